"""A deployment's documents, as the deployer reads and writes them."""

import json
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field

from synth_deploy.common.errors import UsageError
from synth_deploy.common.reporter import Reporter
from synth_deploy.deploying.turns import ChangeTurn, held_turn, take_turn
from synth_deploy.platform.base import OWNER_DOCUMENT, Platform
from synth_deploy.runtime.deployment import (
    RECORD_DOCUMENT,
    ROUTING_SECONDS,
    DeploymentRecord,
    Description,
    description_document,
)
from synth_deploy.runtime.formats import FORMAT, readable
from synth_deploy.runtime.messages import to_json


def new_credential(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(24)}"


@dataclass(frozen=True, repr=False)
class Owner:
    """What only the deployment's owner may read."""

    token: str = field(default_factory=lambda: new_credential("sdt"))
    salt: str = field(default_factory=lambda: secrets.token_hex(16))
    """Keeps a revision's id from revealing anything about its secrets."""

    def encode(self) -> bytes:
        return to_json({"format": FORMAT, **asdict(self)})


class Registry:
    def __init__(self, platform: Platform, name: str) -> None:
        self._platform, self._name = platform, name
        self._documents = platform.documents(name)
        self._missing = f"There is no deployment named {name!r} on {platform.name}."
        self._holds_at = 0.0
        self._last_turn: ChangeTurn | None = None

    @contextmanager
    def turn(self, reporter: Reporter | None = None) -> Iterator[ChangeTurn]:
        """Every change is made within one."""
        with take_turn(self._platform, self._name, reporter or Reporter()) as turn:
            if turn is not self._last_turn:  # What we had opened may have been removed and made again.
                self._last_turn, self._documents = turn, self._platform.documents(self._name)
            yield turn

    def find(self) -> DeploymentRecord | None:
        turn = held_turn(self._platform, self._name) or ChangeTurn()
        turn.record = content = turn.record or self._documents.read(RECORD_DOCUMENT)
        return DeploymentRecord.decode(content) if content else None

    def record(self) -> DeploymentRecord:
        if record := self.find():
            return record
        raise UsageError(self._missing, hint="`synth-deploy ls` lists what there is.")

    def write(self, record: DeploymentRecord, first: Mapping[str, bytes] = {}) -> None:
        """`first` are documents that the record relies on."""
        with self.turn() as turn:
            turn.confirm()
            changed = {} if (content := record.encode()) == turn.record else {RECORD_DOCUMENT: content}
            turn.record = None  # A write that fails may have taken effect.
            if documents := {**first, **changed}:
                self._documents.write_all(documents)
            turn.record = content

    def change(
        self, change: Callable[[DeploymentRecord], object], first: Mapping[str, bytes] = {}
    ) -> DeploymentRecord:
        """Change a fresh copy. Gateways may go by the old one until `await_gateways` has returned."""
        with self.turn():
            record = self.record()
            routing = _routing(record)
            change(record)
            self.write(record, first)
        if _routing(record) != routing:
            self._holds_at = time.monotonic() + ROUTING_SECONDS
        return record

    def await_gateways(self) -> None:
        time.sleep(max(0, self._holds_at - time.monotonic()))

    def update(self, change: Callable[[DeploymentRecord], object]) -> DeploymentRecord:
        """Returns once no gateway routes or admits by what was replaced."""
        record = self.change(change)
        self.await_gateways()
        return record

    def owner(self) -> Owner | None:
        content = self._documents.read(OWNER_DOCUMENT)
        return Owner(**readable(json.loads(content))) if content else None

    def set_owner(self, owner: Owner) -> None:
        self._documents.write(OWNER_DOCUMENT, owner.encode())

    def description(self, revision_id: str) -> Description:
        content = self._documents.read(description_document(revision_id))
        return Description.decode(content) if content else Description()

    def forget(self, revision_id: str) -> None:
        self._documents.delete(description_document(revision_id))


def _routing(record: DeploymentRecord) -> object:
    current = record.revision(record.current)
    return record.token_digest, record.current, current and current.slots, [key.id for key in record.keys]
