"""Retrying and polling, with backoff. It ships to the cloud, so it uses only the standard library."""

import math
import os
import time
from collections.abc import Callable, Iterator
from typing import Self, TypeVar

T = TypeVar("T")


class Tries:
    """Yields once for each try, and pauses in between, longer each time.

    Leave the loop on success. It ends by itself when `seconds` have gone or `count` tries were made:

        for _ in Tries(seconds=30):
            with suppress(ConnectionError):
                return fetch()
        raise GaveUpError

    There is always one try, and the last one comes when the time is up. `async for` works too.
    """

    def __init__(
        self,
        seconds: float = math.inf,
        *,
        count: float = math.inf,
        first_pause: float = 0.1,
        longest_pause: float = 5,
        growth: float = 2,
    ) -> None:
        self.seconds = seconds
        self._started = time.monotonic()
        self._count, self._made = count, 0
        self._pause = first_pause
        self._longest_pause = longest_pause
        self._growth = growth
        self._asked_pause = 0.0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def pause_at_least(self, seconds: float) -> None:
        """Lengthen the next pause only, as a `Retry-After` header asks."""
        self._asked_pause = seconds

    def call(self, action: Callable[[], T], retry_if: Callable[[Exception], bool]) -> T:
        """Call an action and return its result, trying again after each error that `retry_if` accepts.

        Any other error is raised at once. When the tries run out, the last error is raised.
        """
        for _ in self:
            try:
                return action()
            except Exception as error:
                if not retry_if(error):
                    raise
                last = error
        raise last

    def __iter__(self) -> Iterator[None]:
        while (pause := self._next_pause()) is not None:
            if pause:
                time.sleep(pause)
            yield

    def __aiter__(self) -> Self:
        return self  # Not a generator, which would cost asyncio a task each time that a loop is left early.

    async def __anext__(self) -> None:
        if (pause := self._next_pause()) is None:
            raise StopAsyncIteration
        if pause:
            import asyncio  # Here, since it would be a sixth of a command such as `ls`.

            await asyncio.sleep(pause)

    def _next_pause(self) -> float | None:
        """Return the seconds to wait before the next try, or None if there is no next try."""
        self._made += 1
        if self._made == 1:
            return 0
        remaining = self.seconds - self.elapsed
        if self._made > self._count or remaining <= 0:
            return None
        # Callers that failed together should not all return together. `random` belongs to the task.
        spread = 0.75 + os.urandom(1)[0] / 510
        pause = max(self._pause * spread, self._asked_pause)
        self._pause, self._asked_pause = min(self._pause * self._growth, self._longest_pause), 0
        return min(pause, remaining)
