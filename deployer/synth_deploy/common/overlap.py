"""Overlapping calls that do not depend on each other, so that their round trips are waited for once."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")


def together(first: Callable[[], Any], *others: Callable[[], Any]) -> list[Any]:
    """Their results, in order. All have ended before it returns, or raises the earliest call's error.

    Only `first` runs on this thread, where Ctrl-C reaches it. So a slow call goes there.
    """
    with ThreadPoolExecutor(len(others) or 1) as pool:
        pending = [pool.submit(each) for each in others]
        return [first(), *(each.result() for each in pending)]


def within(seconds: float, call: Callable[[], T]) -> T:
    """Raises `TimeoutError` after so long. The call is left behind."""
    return in_background(call).result(seconds)


def in_background(call: Callable[[], T]) -> Future[T]:
    """For a call that changes nothing, since it does not hold up our exit."""
    answer: Future[T] = Future()

    def run() -> None:
        try:
            answer.set_result(call())
        except Exception as error:
            answer.set_exception(error)

    Thread(target=run, daemon=True).start()
    return answer
