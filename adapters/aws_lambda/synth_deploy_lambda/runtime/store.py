"""Bytes by key in a DynamoDB table. A large value lies in S3, and its item points there."""

import asyncio
import hashlib
import time
import zlib
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from synth_deploy.common.retries import Tries
from synth_deploy.runtime.backend import RETENTION_SECONDS, SETTLE_SECONDS, Store, Submitted
from synth_deploy.runtime.rollouts.records import Job
from synth_deploy_lambda.runtime import config
from synth_deploy_lambda.runtime.clients import error_code

# DynamoDB would take 400 KB, but bills each KB written; past this, S3 costs a tenth.
ITEM_BYTES = 100_000
# Up to this, an item is one KB with its key.
_SMALL_BYTES = 800
LINK_SECONDS = 300
SUBMITS_INDEX = "submits"
"""Has only the jobs, by the time of their write."""
_KEYS_PER_CALL = 100

Item = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Table:
    """Blocking; the functions and the deployer share it."""

    client: Callable[[str], Any]
    name: str
    bucket: str
    prefix: str
    retention: int | None
    zips: bool = False
    """For workers only. What a gateway writes, a kept worker of an earlier release may have to read."""

    @classmethod
    def of_rollouts(cls, client: Callable[[str], Any], name: str, bucket: str) -> Self:
        return cls(client, name, bucket, config.ROLLOUTS_PREFIX, RETENTION_SECONDS)

    @classmethod
    def here(cls, client: Callable[[str], Any]) -> Self:
        """This function's rollouts."""
        return cls.of_rollouts(client, config.required(config.TABLE), config.required(config.BUCKET))

    @classmethod
    def of_documents(cls, client: Callable[[str], Any], name: str, bucket: str) -> Self:
        return cls(client, name, bucket, config.DOCUMENTS_PREFIX, None)

    def get(self, key: str) -> bytes | None:
        return self._value(item) if (item := self._item(key)) else None

    def get_many(self, keys: Sequence[str]) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        asked = {self.name: {"Keys": list(map(_id, keys)), "ConsistentRead": True}}
        for _ in Tries(30, first_pause=0.02):
            reply = self.client("dynamodb").batch_get_item(RequestItems=asked)
            items = filter(_unexpired, reply["Responses"].get(self.name, []))
            found |= {item["id"]["S"]: self._value(item) for item in items}
            if not (asked := reply.get("UnprocessedKeys", {})):
                return found
        raise TimeoutError("DynamoDB keeps throttling reads.")

    def submitted(self, after: float, most: int) -> list[Submitted]:
        now = time.time()
        items = (
            self.client("dynamodb")
            .query(
                TableName=self.name,
                IndexName=SUBMITS_INDEX,
                KeyConditionExpression="kind = :kind AND written > :after",
                ExpressionAttributeValues={
                    ":kind": {"S": Job.PREFIX},
                    ":after": {"N": repr(max(after, now - RETENTION_SECONDS))},
                },
                Limit=most,
            )
            .get("Items", [])
        )
        written = ((float(item["written"]["N"]), item["id"]["S"]) for item in items)
        return [
            Submitted(at, key.removeprefix(Job.PREFIX), at, now - at > SETTLE_SECONDS) for at, key in written
        ]

    def put(self, key: str, value: bytes) -> None:
        self.client("dynamodb").put_item(TableName=self.name, Item=self._stored(key, value))

    def create(self, key: str, value: bytes) -> bool:
        return self.put_if(
            self._stored(key, value),
            "attribute_not_exists(id) OR expires < :now",
            {":now": _number(time.time())},
        )

    def put_if(self, item: Item, condition: str, values: Item) -> bool:
        try:
            self.client("dynamodb").put_item(
                TableName=self.name,
                Item=item,
                ConditionExpression=condition,
                ExpressionAttributeValues=values,
            )
        except Exception as error:
            if error_code(error) != "ConditionalCheckFailedException":
                raise
            return False
        return True

    def delete(self, key: str) -> None:
        reply = self.client("dynamodb").delete_item(TableName=self.name, Key=_id(key), ReturnValues="ALL_OLD")
        if location := reply.get("Attributes", {}).get("s3_key"):
            self.client("s3").delete_object(Bucket=self.bucket, Key=location["S"])

    def scan(self, prefixes: tuple[str, ...]) -> Iterator[tuple[str, bytes]]:
        values = {f":p{index}": {"S": prefix} for index, prefix in enumerate(prefixes)}
        pages = (
            self.client("dynamodb")
            .get_paginator("scan")
            .paginate(
                TableName=self.name,
                ConsistentRead=True,
                FilterExpression=" OR ".join(f"begins_with(id, {name})" for name in values),
                ExpressionAttributeValues=values,
            )
        )
        for page in pages:
            yield from ((item["id"]["S"], self._value(item)) for item in page["Items"] if _unexpired(item))

    def link(self, key: str) -> str | None:
        item = self._item(key)
        return self._link(item["s3_key"]["S"]) if item and "s3_key" in item else None

    def publish(self, body: bytes, **headers: str) -> str:
        """A short-lived URL that serves this body. `headers` are as `PutObject` names them."""
        return self._link(self._upload(repr(headers), body, **headers))

    def _item(self, key: str) -> Item | None:
        item = (
            self.client("dynamodb")
            .get_item(TableName=self.name, Key=_id(key), ConsistentRead=True)
            .get("Item")
        )
        return item if item and _unexpired(item) else None

    def _value(self, item: Item) -> bytes:
        if "s3_key" in item:
            return bytes(
                self.client("s3").get_object(Bucket=self.bucket, Key=item["s3_key"]["S"])["Body"].read()
            )
        return zlib.decompress(item["zipped"]["B"]) if "zipped" in item else bytes(item["content"]["B"])

    def _stored(self, key: str, value: bytes) -> Item:
        item = _id(key)
        if len(value) > ITEM_BYTES:
            item["s3_key"] = {"S": self._upload(key, value, ContentType="application/json")}
        elif self.zips and len(value) > _SMALL_BYTES:
            item["zipped"] = {"B": zlib.compress(value)}
        else:
            item["content"] = {"B": value}
        if key.startswith(Job.PREFIX):
            item |= {"kind": {"S": Job.PREFIX}, "written": {"N": repr(time.time())}}
        if self.retention:
            item["expires"] = _number(time.time() + self.retention)
        return item

    def _upload(self, key: str, value: bytes, **headers: str) -> str:
        # Named by content, so that the loser of a race to create a key cannot overwrite the winner.
        name = hashlib.sha256(key.encode() + b"\0")
        name.update(value)
        location = self.prefix + name.hexdigest()
        self.client("s3").put_object(Bucket=self.bucket, Key=location, Body=value, **headers)
        return location

    def _link(self, location: str) -> str:
        where = {"Bucket": self.bucket, "Key": location}
        return str(self.client("s3").generate_presigned_url("get_object", where, ExpiresIn=LINK_SECONDS))


class DynamoStore(Store):
    def __init__(self, table: Table) -> None:
        self.table = table

    async def get(self, key: str) -> bytes | None:
        return await asyncio.to_thread(self.table.get, key)

    async def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        distinct = list(set(keys))
        batches = (distinct[at : at + _KEYS_PER_CALL] for at in range(0, len(distinct), _KEYS_PER_CALL))
        replies = await asyncio.gather(*(asyncio.to_thread(self.table.get_many, each) for each in batches))
        return list(map(ChainMap(*replies).get, keys))

    async def submitted(self, after: float, most: int) -> list[Submitted]:
        return await asyncio.to_thread(self.table.submitted, after, most)

    async def put(self, key: str, value: bytes) -> None:
        await asyncio.to_thread(self.table.put, key, value)

    async def create(self, key: str, value: bytes) -> bool:
        return await asyncio.to_thread(self.table.create, key, value)

    async def link(self, key: str, size: int) -> str | None:
        return await asyncio.to_thread(self.table.link, key) if size > config.INLINE_BYTES else None


def _id(key: str) -> Item:
    return {"id": {"S": key}}


def _number(value: float) -> dict[str, str]:
    return {"N": str(int(value))}


def _unexpired(item: Item) -> bool:
    # DynamoDB takes days to remove what has expired.
    return "expires" not in item or float(item["expires"]["N"]) >= time.time()
