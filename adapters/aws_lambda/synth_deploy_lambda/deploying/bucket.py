"""A deployment's bucket. It lies outside the stack, which cannot be made until the zips are in it."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from botocore.exceptions import ClientError

from synth_deploy.common.errors import PlatformError
from synth_deploy.common.overlap import together
from synth_deploy_lambda.deploying.account import (
    OWNER_TAG,
    PREFIX,
    Account,
    name_taken_error,
    retry_through,
    tag_values,
)
from synth_deploy_lambda.deploying.template import OBJECT_DAYS
from synth_deploy_lambda.runtime import config
from synth_deploy_lambda.runtime.clients import error_code, ignoring

_LIFECYCLE = [
    {"ID": "rollouts", "Filter": {"Prefix": config.ROLLOUTS_PREFIX}, "Expiration": {"Days": OBJECT_DAYS}},
    {"ID": "uploads", "Filter": {"Prefix": ""}, "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 1}},
]


class Bucket:
    def __init__(self, account: Account, deployment: str) -> None:
        self._account = account
        self._deployment = deployment
        self._s3 = account.client("s3")
        self.name = account.bucket_name(deployment)

    def tags(self) -> dict[str, str] | None:
        """The bucket's tags. None if it does not exist; empty if it has none or is in another account."""
        try:
            return tag_values(
                self._s3.get_bucket_tagging(Bucket=self.name, ExpectedBucketOwner=self._account.id)["TagSet"]
            )
        except ClientError as error:
            if error_code(error) == "NoSuchBucket":
                return None
            if error_code(error) == "NoSuchTagSet" or (
                error_code(error) == "AccessDenied" and not self._is_in_our_account()
            ):
                return {}
            raise

    def is_ours(self) -> bool:
        return (self.tags() or {}).get(OWNER_TAG) == self._deployment

    def ensure(self, *, first: bool) -> set[str]:
        """Make the bucket if it is missing, and return the keys of the code in it."""

        def make() -> None:
            # S3 takes a while to agree that a bucket was made, or that the last one of this name was deleted.
            passing = ("NoSuchBucket", "OperationAborted", "BucketAlreadyOwnedByYou")
            retry_through(lambda: self._create_or_update(first), *passing)

        def keys() -> set[str]:
            with ignoring("NoSuchBucket"):
                return {each["Key"] for page in self._pages(config.CODE_PREFIX) for each in page}
            return set()

        present: set[str] = together(make, keys)[1]
        return present

    def _create_or_update(self, first: bool) -> None:
        """Create the bucket or update its tags, and on a first deploy set its expiry rules."""
        found, tags = self.tags(), self._account.tags(self._deployment)
        if found is None:
            region = self._account.region
            place = {} if region == "us-east-1" else {"LocationConstraint": region}
            # Tagged as it is made, so that no interruption leaves a bucket that we cannot recognise.
            self._s3.create_bucket(Bucket=self.name, CreateBucketConfiguration={"Tags": tags, **place})
        elif found.get(OWNER_TAG) != self._deployment:
            raise name_taken_error(f"S3 bucket {self.name}")
        elif not tag_values(tags).items() <= found.items():
            merged = [{"Key": key, "Value": value} for key, value in (found | tag_values(tags)).items()]
            self._s3.put_bucket_tagging(Bucket=self.name, Tagging={"TagSet": merged})
        if first or found is None:
            rules = [rule | {"Status": "Enabled"} for rule in _LIFECYCLE]
            self._s3.put_bucket_lifecycle_configuration(
                Bucket=self.name, LifecycleConfiguration={"Rules": rules}
            )

    def upload(self, files: Mapping[str, Callable[[], Path]]) -> None:
        """Upload files by key. Each callable makes its file, which goes up as soon as it is made."""
        from boto3.exceptions import S3UploadFailedError
        from boto3.s3.transfer import TransferConfig

        # On some machines boto3 would pick awscrt's client, which has other errors and ignores our settings.
        upload = partial(self._s3.upload_file, Config=TransferConfig(preferred_transfer_client="classic"))
        try:
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(lambda key: upload(str(files[key]()), self.name, key), files))
        except S3UploadFailedError as error:
            raise PlatformError(str(error), hint="Run the command again.") from error

    def upload_template(self, body: bytes) -> str:
        """Upload a template and return its URL. CloudFormation copies it, so it may be pruned later."""
        key = f"{config.CODE_PREFIX}template-{hashlib.sha256(body).hexdigest()[:16]}.json"
        self._s3.put_object(Bucket=self.name, Key=key, Body=body)
        return f"{self._s3.meta.endpoint_url.rstrip('/')}/{self.name}/{key}"

    def prune(self, prefix: str, needed: Callable[[str], bool]) -> None:
        """Delete the objects under a prefix, except those that are `needed`."""
        for page in self._pages(prefix):
            if unneeded := [{"Key": each["Key"]} for each in page if not needed(each["Key"])]:
                reply = self._s3.delete_objects(Bucket=self.name, Delete={"Objects": unneeded, "Quiet": True})
                for failure in reply.get("Errors", []):
                    raise PlatformError(
                        f"S3 did not delete {self.name}/{failure['Key']}: {failure['Message']}"
                    )

    def remove(self) -> None:
        """Empty the bucket and delete it."""

        def empty_and_delete() -> None:
            self.prune("", lambda key: False)
            self._s3.delete_bucket(Bucket=self.name)

        # An invocation outlives its function, and may write once more after the bucket was emptied.
        retry_through(empty_and_delete, "BucketNotEmpty", "OperationAborted")

    def _pages(self, prefix: str) -> Iterator[list[dict[str, Any]]]:
        """The objects under a prefix, a page at a time."""
        for page in self._s3.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix):
            yield page.get("Contents", [])

    def _is_in_our_account(self) -> bool:
        return self._deployment in deployments_with_buckets(self._account)


def deployments_with_buckets(account: Account) -> set[str]:
    """The deployment names that this account has a bucket for in this region."""
    pages = (
        account.client("s3")
        .get_paginator("list_buckets")
        .paginate(Prefix=PREFIX, PaginationConfig={"PageSize": 1000})
    )
    buckets = {bucket["Name"] for page in pages for bucket in page["Buckets"]}
    names = {bucket.removeprefix(PREFIX).rpartition("-")[0] for bucket in buckets}
    return {name for name in names if account.bucket_name(name) in buckets}
