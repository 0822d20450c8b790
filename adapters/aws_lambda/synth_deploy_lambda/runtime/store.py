"""A store in a DynamoDB table. A large value lies in S3, and its item points there."""

import hashlib
import os
import time
import zlib
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

from synth_deploy.common.errors import PlatformError
from synth_deploy.common.retries import Tries
from synth_deploy.runtime.rollouts.records import Job
from synth_deploy.runtime.store import (
    RETENTION_SECONDS,
    SETTLE_SECONDS,
    SHARED_PREFIX,
    THREADS,
    Purpose,
    Store,
    Submitted,
)
from synth_deploy_lambda.runtime import config
from synth_deploy_lambda.runtime.clients import ignoring

# DynamoDB would take 400 KB, but bills each KB written; past this, S3 costs a tenth.
ITEM_BYTES = 100_000
# Up to this, an item is one KB with its key.
_SMALL_BYTES = 800
LINK_SECONDS = 300
SUBMITS_INDEX = "submits"
"""The index that lists the jobs by the time of their write."""
SHARED_OBJECTS = config.DOCUMENTS_PREFIX + SHARED_PREFIX
"""Starts the keys of the only objects among the documents that a function may write."""
_KEYS_PER_CALL = 100
_NO_TABLE = "ResourceNotFoundException"

Item = dict[str, dict[str, Any]]


class TableStore(Store):
    """Rollouts have one table. Documents and sessions share another, which a worker cannot reach."""

    def __init__(
        self,
        client: Callable[[str], Any],
        purpose: Purpose,
        table: str,
        bucket: str,
        translate_errors: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._client, self._table, self._bucket = client, table, bucket
        self._holds_rollouts = purpose is Purpose.ROLLOUTS
        self._translate_errors = translate_errors

    @classmethod
    def from_environment(cls, client: Callable[[str], Any], purpose: Purpose) -> Self:
        """The store that this function's environment variables name."""
        table = config.required(config.TABLE if purpose is Purpose.ROLLOUTS else config.DOCUMENTS)
        return cls(client, purpose, table, config.required(config.BUCKET))

    def get(self, key: str) -> bytes | None:
        return self._read_value(item) if (item := self._get_item(key)) else None

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        distinct = list(set(keys))
        batches = (distinct[at : at + _KEYS_PER_CALL] for at in range(0, len(distinct), _KEYS_PER_CALL))
        with ThreadPoolExecutor(THREADS) as pool:
            return list(map(ChainMap(*pool.map(self._get_batch, batches)).get, keys))

    def put(self, key: str, value: bytes) -> None:
        # A large value always takes the key's one object, so that rewrites leave no old ones behind.
        self._call("dynamodb", "put_item", TableName=self._table, Item=self._make_item(key, value, key))

    def create(self, key: str, value: bytes) -> bool:
        # A large value takes a new object, so that the loser of a race cannot overwrite the winner's.
        item = self._make_item(key, value, object_name=f"{key} {os.urandom(16).hex()}")
        reply = self._call(
            "dynamodb",
            "put_item",
            "ConditionalCheckFailedException",
            TableName=self._table,
            Item=item,
            ConditionExpression="attribute_not_exists(id) OR expires < :now",
            ExpressionAttributeValues={":now": _number_attribute(time.time())},
        )
        return bool(reply)

    def delete(self, key: str) -> None:
        request = {"TableName": self._table, "Key": _item_key(key), "ReturnValues": "ALL_OLD"}
        reply = self._call("dynamodb", "delete_item", _NO_TABLE, **request)
        if location := reply.get("Attributes", {}).get("s3_key"):
            self._call("s3", "delete_object", Bucket=self._bucket, Key=location["S"])

    def scan(self, prefixes: tuple[str, ...]) -> Iterator[tuple[str, bytes]]:
        values = {f":p{index}": {"S": prefix} for index, prefix in enumerate(prefixes)}
        request: dict[str, Any] = {
            "TableName": self._table,
            "ConsistentRead": True,
            "FilterExpression": " OR ".join(f"begins_with(id, {name})" for name in values),
            "ExpressionAttributeValues": values,
        }
        while True:
            page = self._call("dynamodb", "scan", **request)
            for item in filter(_is_unexpired, page["Items"]):
                yield item["id"]["S"], self._read_value(item)
            if "LastEvaluatedKey" not in page:
                return
            request["ExclusiveStartKey"] = page["LastEvaluatedKey"]

    def submitted(self, after: float, most: int) -> list[Submitted]:
        now = time.time()
        reply = self._call(
            "dynamodb",
            "query",
            TableName=self._table,
            IndexName=SUBMITS_INDEX,
            KeyConditionExpression="kind = :kind AND written > :after",
            ExpressionAttributeValues={
                ":kind": {"S": Job.PREFIX},
                ":after": {"N": repr(max(after, now - RETENTION_SECONDS))},
            },
            Limit=most,
        )
        written = ((float(item["written"]["N"]), item["id"]["S"]) for item in reply.get("Items", []))
        return [
            Submitted(at, key.removeprefix(Job.PREFIX), at, now - at > SETTLE_SECONDS) for at, key in written
        ]

    def link(self, key: str, size: int) -> str | None:
        item = self._get_item(key) if size > config.INLINE_BYTES else None
        return self._presign(item["s3_key"]["S"]) if item and "s3_key" in item else None

    def publish(self, body: bytes, **headers: str) -> str:
        """Upload a body and return a short-lived URL for it. `headers` are as `PutObject` names them."""
        return self._presign(self._upload(f"{headers} {hashlib.sha256(body).hexdigest()}", body, **headers))

    def _call(self, service: str, operation: str, *expected_errors: str, **request: Any) -> dict[str, Any]:
        """AWS's reply to one request. It is empty if AWS answers with an expected error."""
        with self._translate_errors(), ignoring(*expected_errors):
            reply: dict[str, Any] = getattr(self._client(service), operation)(**request)
            return reply | {"Body": reply["Body"].read()} if "Body" in reply else reply
        return {}

    def _get_item(self, key: str) -> Item | None:
        request = {"TableName": self._table, "Key": _item_key(key), "ConsistentRead": True}
        item = self._call("dynamodb", "get_item", _NO_TABLE, **request).get("Item")
        return item if item and _is_unexpired(item) else None

    def _get_batch(self, keys: Sequence[str]) -> dict[str, bytes]:
        """The values of those keys that exist. DynamoDB may answer for only some keys at a time."""
        found: dict[str, bytes] = {}
        request = {self._table: {"Keys": list(map(_item_key, keys)), "ConsistentRead": True}}
        for _ in Tries(30, first_pause=0.02):
            reply = self._call("dynamodb", "batch_get_item", _NO_TABLE, RequestItems=request)
            items = filter(_is_unexpired, reply.get("Responses", {}).get(self._table, []))
            found |= {item["id"]["S"]: self._read_value(item) for item in items}
            if not (request := reply.get("UnprocessedKeys", {})):
                return found
        raise PlatformError("DynamoDB keeps throttling reads.", hint="Try again in a minute.")

    def _read_value(self, item: Item) -> bytes:
        """The value that an item holds, or points to in S3."""
        if "s3_key" in item:
            return bytes(self._call("s3", "get_object", Bucket=self._bucket, Key=item["s3_key"]["S"])["Body"])
        return zlib.decompress(item["zipped"]["B"]) if "zipped" in item else bytes(item["content"]["B"])

    def _make_item(self, key: str, value: bytes, object_name: str) -> Item:
        """The item that stands for a value. A large value is uploaded first, under `object_name`."""
        item = _item_key(key)
        if len(value) > ITEM_BYTES:
            item["s3_key"] = {"S": self._upload(object_name, value, ContentType="application/json")}
        elif len(value) > _SMALL_BYTES:
            item["zipped"] = {"B": zlib.compress(value)}
        else:
            item["content"] = {"B": value}
        if key.startswith(Job.PREFIX):
            item |= {"kind": {"S": Job.PREFIX}, "written": {"N": repr(time.time())}}
        if self._holds_rollouts:
            item["expires"] = _number_attribute(time.time() + RETENTION_SECONDS)
        return item

    def _upload(self, name: str, value: bytes, **headers: str) -> str:
        """Put a value in the bucket, under the prefix that its writer may use. Returns the object's key."""
        prefix = config.ROLLOUTS_PREFIX if self._holds_rollouts else config.DOCUMENTS_PREFIX
        if not self._holds_rollouts and name.startswith(SHARED_PREFIX):
            prefix = SHARED_OBJECTS
        location = prefix + hashlib.sha256(name.encode()).hexdigest()
        self._call("s3", "put_object", Bucket=self._bucket, Key=location, Body=value, **headers)
        return location

    def _presign(self, location: str) -> str:
        """A short-lived URL for an object in the bucket."""
        where = {"Bucket": self._bucket, "Key": location}
        return str(self._client("s3").generate_presigned_url("get_object", where, ExpiresIn=LINK_SECONDS))


def _item_key(key: str) -> Item:
    return {"id": {"S": key}}


def _number_attribute(value: float) -> dict[str, str]:
    return {"N": str(int(value))}


def _is_unexpired(item: Item) -> bool:
    # DynamoDB takes days to remove what has expired.
    return "expires" not in item or float(item["expires"]["N"]) >= time.time()
