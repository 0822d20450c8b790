"""A deployment's stores as the deployer reaches them, and what it holds in SSM Parameter Store."""

from collections.abc import Callable
from functools import partial

from synth_deploy.platform.base import OWNER_DOCUMENT
from synth_deploy.runtime.store import Purpose, Store
from synth_deploy_lambda.deploying.account import (
    PREFIX,
    Account,
    name_taken_error,
    parameters_path,
    translate_errors,
)
from synth_deploy_lambda.deploying.template import DOCUMENTS_TABLE, ROLLOUTS_TABLE
from synth_deploy_lambda.runtime.clients import ignoring
from synth_deploy_lambda.runtime.secrets import MARK, pack, read_packed
from synth_deploy_lambda.runtime.store import TableStore

SECRETS = "secrets"
_DELETE_BATCH = 10


def open_store(account: Account, deployment: str, purpose: Purpose) -> Store:
    if purpose is Purpose.LEASES:
        return _LeaseStore(account, deployment)
    return _TableStore(account, deployment, purpose)


class _TableStore(TableStore):
    """A table, except that the owner's token is a SecureString, which no function can read."""

    def __init__(self, account: Account, deployment: str, purpose: Purpose) -> None:
        table = PREFIX + deployment + (ROLLOUTS_TABLE if purpose is Purpose.ROLLOUTS else DOCUMENTS_TABLE)
        super().__init__(account.client, purpose, table, account.bucket_name(deployment), translate_errors)
        # Made only on use, since an SSM client is slow to make.
        self._parameters = partial(Parameters, account, deployment)

    @translate_errors()
    def get(self, key: str) -> bytes | None:
        return self._parameters().read(key) if key == OWNER_DOCUMENT else super().get(key)

    @translate_errors()
    def put(self, key: str, value: bytes) -> None:
        if key == OWNER_DOCUMENT:
            self._parameters().write(key, value)
        else:
            super().put(key, value)


class _LeaseStore(Store):
    """Plain SSM parameters, which need no stack or bucket, so that a first deploy has them too."""

    can_reuse_keys = False  # AWS asks for 30 s between deleting a parameter and creating one of that name.

    def __init__(self, account: Account, deployment: str) -> None:
        self._ssm = account.client("ssm")
        self._tags = account.tags(deployment)
        # Apart from the deployment's other parameters, which `down` removes while it holds the lease.
        self._path = parameters_path(f"_leases/{deployment}")

    @translate_errors()
    def get(self, key: str) -> bytes | None:
        with ignoring("ParameterNotFound"):
            return str(self._ssm.get_parameter(Name=f"{self._path}/{key}")["Parameter"]["Value"]).encode()
        return None

    @translate_errors()
    def put(self, key: str, value: bytes) -> None:
        self._put_parameter(key, value, Overwrite=True)

    @translate_errors()
    def create(self, key: str, value: bytes) -> bool:
        with ignoring("ParameterAlreadyExists", "TooManyUpdates"):
            self._put_parameter(key, value, Tags=self._tags)
            return True
        return False

    @translate_errors()
    def delete(self, key: str) -> None:
        self._ssm.delete_parameters(Names=[f"{self._path}/{key}"])

    def _put_parameter(self, key: str, value: bytes, **options: object) -> None:
        self._ssm.put_parameter(Name=f"{self._path}/{key}", Value=value.decode(), Type="String", **options)


class Parameters:
    """A deployment's token and secrets, as SecureStrings. CloudFormation cannot make those."""

    def __init__(self, account: Account, deployment: str) -> None:
        self._ssm = account.client("ssm")
        self._tags = account.tags(deployment)
        self.path = parameters_path(deployment)

    def read(self, name: str) -> bytes | None:
        return read_packed(self._ssm, f"{self.path}/{name}")

    def write(self, name: str, content: bytes) -> None:
        """Store a value under a name, writing only the parts that have changed."""
        folder = f"{self.path}/{name}"
        found, wanted = self.check(folder), pack(folder, content)
        for part, value in wanted.items():
            if found.get(part) != value:
                # Parameter Store takes tags only for a new parameter.
                how = {"Overwrite": True} if part in found else {"Tags": self._tags}
                self._ssm.put_parameter(Name=part, Value=value, Type="SecureString", **how)
        self._delete(sorted(found.keys() - wanted.keys()))

    def check(self, folder: str) -> dict[str, str]:
        """The parameters under a path, by name. Fails if one of them is not ours."""
        found = self._under(folder)
        for name, value in found.items():
            if not value.startswith(MARK):
                raise name_taken_error(f"SSM parameter {name}")
        return found

    def ours(self) -> list[str]:
        """The full names of the deployment's parameters."""
        return sorted(name for name, value in self._under(self.path).items() if value.startswith(MARK))

    def prune(self, unneeded: Callable[[str], bool]) -> None:
        """Delete each value whose name, as `write` took it, is `unneeded`."""
        self._delete(
            [part for part in self.ours() if unneeded(part.removeprefix(f"{self.path}/").rpartition("/")[0])]
        )

    def _under(self, path: str) -> dict[str, str]:
        """Every parameter under a path, with its decrypted value."""
        listing = self._ssm.get_paginator("get_parameters_by_path")
        pages = listing.paginate(Path=path, Recursive=True, WithDecryption=True)
        return {each["Name"]: each["Value"] for page in pages for each in page["Parameters"]}

    def _delete(self, parts: list[str]) -> None:
        for start in range(0, len(parts), _DELETE_BATCH):
            self._ssm.delete_parameters(Names=parts[start : start + _DELETE_BATCH])
