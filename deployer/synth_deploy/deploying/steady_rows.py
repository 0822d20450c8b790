"""Rows that two imports have agreed on. An import that gives them again needs no second one."""

from synth_deploy.contract.json_values import Json
from synth_deploy.packaging import cache
from synth_deploy.platform.base import Release

_KIND = "steady-rows"


class SteadyRows:
    def __init__(self, release: Release) -> None:
        self._tasks = (release.name, release.bundle.code_digest)

    @property
    def are_expected(self) -> bool:
        """Whether a task of this name or with this code has passed here before."""
        return any(map(_is_known, self._tasks))

    def include(self, rows: Json) -> bool:
        return _is_known(rows)

    def add(self, rows: Json) -> None:
        for each in (rows, *self._tasks):
            cache.remember(_KIND, cache.fingerprint(each), True)


def _is_known(value: object) -> bool:
    return cache.find(_KIND, cache.fingerprint(value)) is not None
