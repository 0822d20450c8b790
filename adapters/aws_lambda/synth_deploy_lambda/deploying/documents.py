"""Durable documents: a table that the gateway can read and the worker cannot, and the token in SSM."""

from synth_deploy.platform.base import OWNER_DOCUMENT, Documents
from synth_deploy_lambda.deploying.account import Account, ignoring, refusals
from synth_deploy_lambda.deploying.parameters import Parameters
from synth_deploy_lambda.deploying.template import DOCUMENTS_TABLE
from synth_deploy_lambda.runtime.store import Table


class LambdaDocuments(Documents):
    def __init__(self, account: Account, deployment: str) -> None:
        self._account = account
        self._deployment = deployment

    @refusals()
    def read(self, name: str) -> bytes | None:
        if name == OWNER_DOCUMENT:
            return self._parameters().read(name)
        with ignoring("ResourceNotFoundException"):
            return self._table().get(name)
        return None

    @refusals()
    def write(self, name: str, content: bytes) -> None:
        if name == OWNER_DOCUMENT:
            self._parameters().write(name, content)
        else:
            self._table().put(name, content)

    @refusals()
    def delete(self, name: str) -> None:
        if name == OWNER_DOCUMENT:
            self._parameters().prune(lambda each: each == name)
        else:
            with ignoring("ResourceNotFoundException"):
                self._table().delete(name)

    def _parameters(self) -> Parameters:
        return Parameters(self._account, self._deployment)

    def _table(self) -> Table:
        names = self._account.names(self._deployment)
        return Table.of_documents(self._account.client, names.stack + DOCUMENTS_TABLE, names.bucket)
