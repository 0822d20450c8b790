"""How long work tells its caller what it is doing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Reporter:
    """Receives progress. This base class shows nothing; the command line's subclass prints."""

    @contextmanager
    def step(self, title: str) -> Iterator[None]:
        """Show that a step is running until the block ends."""
        yield

    def detail(self, text: str) -> None:
        """Show what the current step is doing. The next detail replaces this one."""

    @contextmanager
    def progress(self, total: int) -> Iterator[Callable[[], None]]:
        """Show a count of rollouts until the block ends. Yields what to call for each further one."""
        yield lambda: None

    def note(self, text: str) -> None:
        """Show a message that stays on the screen."""

    def confirm(self, question: str) -> bool:
        """Ask the user a yes-or-no question. With nobody to ask, the answer is no."""
        return False
