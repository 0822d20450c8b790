"""Running independent calls on threads, so that their round trips overlap."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")


def together(first: Callable[[], Any], *others: Callable[[], Any]) -> list[Any]:
    """Run the calls at the same time, wait for them all, and return their results in order.

    If several fail, the error of the earliest argument is raised. Only `first` runs on this thread, where
    Ctrl-C reaches it, so pass the slowest call first.
    """
    with ThreadPoolExecutor(len(others) or 1) as pool:
        pending = [pool.submit(each) for each in others]
        return [first(), *(each.result() for each in pending)]


def in_background(call: Callable[[], T]) -> Future[T]:
    """Start the call on a daemon thread. Exit does not wait for it, so the call must change nothing."""
    answer: Future[T] = Future()
    answer.set_running_or_notify_cancel()  # The call cannot be cancelled.

    def run() -> None:
        try:
            answer.set_result(call())
        except Exception as error:
            answer.set_exception(error)

    Thread(target=run, daemon=True).start()
    return answer
