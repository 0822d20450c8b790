"""Printing. Results go to stdout and everything else to stderr. Text is never read as markup."""

from __future__ import annotations

import functools
import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from synth_deploy.common.reporter import Reporter

if TYPE_CHECKING:
    from rich.console import Console
    from rich.status import Status
    from rich.text import Text

    from synth_deploy.common.errors import SynthDeployError

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


@functools.cache
def _console(stderr: bool) -> Console:
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def stdout() -> Console:
    return _console(False)


def stderr() -> Console:
    return _console(True)


def printable(text: object) -> str:
    """Make text safe for a terminal: colours are dropped, and other control codes are spelled out."""
    plain = _COLOUR.sub("", str(text)).replace("\r\n", "\n")
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], plain)


def styled(*parts: str | tuple[str, str]) -> Text:
    """Join plain parts and (text, style) parts into a text that is safe for a terminal."""
    from rich.text import Text

    pairs = ((part, "") if isinstance(part, str) else part for part in parts)
    return Text.assemble(*((printable(text), style) for text, style in pairs))


def say(console: Console, *parts: str | tuple[str, str], prose: bool = False) -> None:
    """Print the parts as one line. On a terminal, `prose` breaks between words."""
    line = styled(*parts)
    # A command, path or URL must stay whole, to be copied.
    wrap = prose and console.is_terminal and not re.search(r"synth-deploy |(?<!\S)/|://", line.plain)
    console.print(line, soft_wrap=not wrap)


def mark(ok: bool) -> tuple[str, str]:
    """A green tick or a red cross, as a part for `say`."""
    if not stderr().encoding.startswith("utf"):
        return ("ok ", "green") if ok else ("failed ", "red")
    return ("✓ ", "green") if ok else ("✗ ", "red")


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def print_result(as_json: bool, answer: object, text: str) -> None:
    """Print `answer` as JSON, or else `text`."""
    if as_json:
        print_json(answer)
    else:
        say(stdout(), text)


def print_fields(fields: Iterable[tuple[str, object]], console: Console | None = None) -> None:
    """Print labelled values in two aligned columns. A value that is None or empty gets no line."""
    shown = [(label, value) for label, value in fields if value not in (None, "", [])]
    width = max((len(label) for label, _ in shown), default=0)
    for label, value in shown:
        say(console or stdout(), (f"  {label:<{width}}  ", "dim"), str(value))


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str | None]], console: Console | None = None
) -> None:
    """Print aligned columns, with a dash for an empty cell. No line wraps, so that ids can be piped."""
    from rich.cells import cell_len, set_cell_size

    cells = [[" ".join(printable(cell or "-").split()) for cell in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    heading, *lines = ("  ".join(map(set_cell_size, row, widths)).rstrip() for row in cells)
    say(console or stdout(), (heading, "bold"))
    for line in lines:
        print(line, file=(console or stdout()).file)


def print_error(error: SynthDeployError) -> None:
    say(stderr(), ("Error: ", "bold red"), error.message, prose=True)
    for line in error.detail.strip("\r\n").splitlines():
        say(stderr(), (f"  {line}", "dim"))
    if error.hint:
        say(stderr(), (error.hint, "yellow"))


def size_text(size: float) -> str:
    from rich.filesize import decimal

    return decimal(int(size))


def time_text(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


class TerminalReporter(Reporter):
    """A spinner for each step on a terminal, and one plain line for each step elsewhere."""

    def __init__(self) -> None:
        self.prints_steps = True
        """If False, a step leaves no line behind."""
        self._titles: list[str] = []
        self._spinner: Status | None = None

    @contextmanager
    def step(self, title: str) -> Iterator[None]:
        started, ok = time.monotonic(), False
        animated = stderr().is_interactive
        if self.prints_steps and not animated:
            say(stderr(), f"{title}...")
        self._titles.append(title)
        self._update_spinner()
        try:
            yield
            ok = True
        finally:
            self._titles.pop()
            self._update_spinner()
            if self.prints_steps and animated:
                say(stderr(), mark(ok), title, (f"  {time.monotonic() - started:.1f}s", "dim"))

    def detail(self, text: str) -> None:
        self._update_spinner(text)

    @contextmanager
    def progress(self, total: int) -> Iterator[Callable[[], None]]:
        """Show a bar on a terminal. Elsewhere, print a line at each tenth."""
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

        def advance() -> None:
            bar.advance(task)
            if bar.disable and (done := bar.tasks[0].completed) % max(total // 10, 50) == 0:
                self.note(f"{done:,} of {total:,} rollouts")

        columns = (BarColumn(), MofNCompleteColumn(), "rollouts", TimeRemainingColumn())
        with Progress(*columns, console=stderr(), transient=True, disable=not stderr().is_interactive) as bar:
            task = bar.add_task("", total=total)
            yield advance

    def note(self, text: str) -> None:
        say(stderr(), text, prose=True)

    def confirm(self, question: str) -> bool:
        """Ask a yes-or-no question. Without a terminal, the answer is no."""
        if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
            return False
        from rich.prompt import Confirm

        self._stop_spinner()
        try:
            return Confirm.ask(styled(question), console=stderr(), default=False)
        except EOFError:
            return False
        finally:
            self._update_spinner()

    def _update_spinner(self, detail: str = "") -> None:
        """Show the current step's title and `detail` in the spinner, or stop it if no step is under way."""
        if not (self._titles and stderr().is_interactive):
            return self._stop_spinner()
        text = styled(self._titles[-1], (f"  {detail}", "dim"))
        if self._spinner is None:
            self._spinner = stderr().status(text)
            self._spinner.start()
        return self._spinner.update(text)

    def _stop_spinner(self) -> None:
        if self._spinner is not None:
            self._spinner.stop()
            self._spinner = None
