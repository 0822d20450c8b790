"""How a session looks in a terminal."""

from __future__ import annotations

import functools
import queue
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING

from synth_deploy.cli.output import (
    print_fields,
    print_json,
    print_table,
    say,
    stderr,
    stdout,
    styled,
    time_text,
)
from synth_deploy.common.errors import SessionError
from synth_deploy.common.overlap import in_background
from synth_deploy.common.process import Terminated
from synth_deploy.common.wording import LONG_CHARACTERS, figure, mean_text, shortened
from synth_deploy.report.page.diffs import differences
from synth_deploy.search.results import curve, generation_text, texts, training_rows
from synth_deploy.search.statistics import change

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

    from synth_deploy.search.shapes import Event, FrontPrompt, Progress, Results, SessionUsage, Status
    from synth_deploy.sessions.session import Session

_BARS = "▁▂▃▄▅▆▇█"
_LOOK_SECONDS = 1
_LAST_EVENTS_SECONDS = 10
_PROMPT_LINES = 16
_MOST_BARS = 60


def show_sessions(sessions: list[Status]) -> None:
    """Print a line for each session or evaluation, and their total cost."""
    from synth_deploy.search.costs.spending import dollars_text, total_text

    if not sessions:
        return say(stderr(), "There is no session yet. Every deploy registers one.")
    rows = [
        (
            each["session_id"],
            each["status"],
            each["algorithm"],
            _task_text(each),
            ", ".join(each["models"]),
            _best_text(each["progress"]),
            each["verdict"],
            dollars_text(each["dollars"], each["estimated"]),
            time_text(datetime.fromisoformat(each["created_at"]).timestamp()),
        )
        for each in sessions
    ]
    headings = ("SESSION", "STATUS", "ALGORITHM", "TASK", "MODEL", "BEST", "VERDICT", "DOLLARS", "CREATED")
    print_table(headings, rows)
    total = total_text([each["dollars"] for each in sessions], any(each["estimated"] for each in sessions))
    return say(stderr(), f"Total: {total}")


def show_status(status: Status, as_json: bool) -> None:
    if as_json:
        return print_json(status)
    fields = {
        "Session": status["session_id"],
        "Status": status["status"],
        "Task": _task_text(status),
        "Runner": status.get("runner"),
        "Progress": _progress(status),
    }
    print_fields(fields.items())
    for text in filter(None, (status.get("detail"), status.get("hint"))):
        say(stdout(), text)
    return None


def _task_text(status: Status) -> str | None:
    name = status.get("deployment")
    return f"{name} on {status.get('platform')}" if name else status.get("container_url")


def show_results(results: Results, console: Console) -> None:
    if not (best := results.get("best_prompt")):
        return say(console, f"The session is {results['status']}, and has scored no prompt.")
    so_far = "" if results["status"] == "completed" else f" so far (the session is {results['status']})"
    say(console, *_best_prompt(results, f"Best prompt{so_far}"))
    rewards = [reward for _, reward in curve(results)] or [best["reward"]]
    on_rows = f", the last on {rows:,} rows" if (rows := training_rows(results)) else ""
    fields = [("Session", results["session_id"]), ("Training", _curve(rewards, console) + on_rows)]
    if (usage := results.get("usage")) and usage.get("max_rollouts"):
        fields += _spending_fields(usage)
    print_fields([*fields, ("Revision", ", ".join(results.get("revisions", [])))], console)
    _show_objectives(results, console)
    for note in results.get("notes", []):
        say(console, (note, "yellow"))
    if heldout := results.get("heldout"):
        colour = "green" if heldout["verdict"] == "gain" else "yellow"
        say(console, "\n", (heldout["summary"], f"bold {colour}"))
    return None


def _best_prompt(results: Results, title: str) -> Iterator[tuple[str, str]]:
    """Yield each module of the best prompt under a title, as (text, style) parts."""
    seed = texts(results.get("seed_prompt"))
    for name, text in texts(results.get("best_prompt")).items():
        yield from [(f"\n{title}: {name}", "bold"), *_changes(seed.get(name), text), ("\n", "")]


@functools.lru_cache(64)  # The live panel asks every second.
def _changes(seed: str | None, best: str) -> list[tuple[str, str]]:
    """Say how a module's best text differs from the seed prompt's, in (text, style) parts."""
    if seed is None:
        return [(f"\n{best}", "")]
    if seed == best:
        is_long = len(best) > LONG_CHARACTERS
        return [(f" (unchanged, {len(best):,} characters)", "dim"), ("" if is_long else f"\n{best}", "")]
    parts = [(" (changes from the seed prompt: [-removed-] {+added+})\n", "dim")]
    for kept, removed, added in differences(seed, best):
        parts.append((shortened(kept), ""))
        parts += [(f"[-{shortened(removed)}-]", "red")] if removed else []
        parts += [(f"{{+{added}+}}", "green")] if added else []
    return parts


def _show_objectives(results: Results, console: Console) -> None:
    """Print each objective's mean by row for the seed prompt and the best one, and the Pareto front."""
    heldout = results["heldout"].get("objectives", {}) if "heldout" in results else {}
    rows = [
        (
            name,
            figure(each["seed"], each["best"]),
            figure(each["best"], each["seed"]),
            " and ".join(dict.fromkeys(f"{count:,}" for count in (each["seed_rows"], each["best_rows"]))),
        )
        for name, each in heldout.items()
    ]
    if rows:
        say(console)
        print_table(("MEAN BY HELD-OUT ROW", "SEED", "BEST", "ROWS"), rows, console)
    if front := results.get("pareto_front"):
        names = list(dict.fromkeys(name for each in front for name in each["objectives"]))
        say(console, "\nOther prompts on the Pareto front. To write one: results --out FILE --candidate ID")
        headings = ("ID", "REWARD", *map(str.upper, names))
        print_table(headings, (_front_row(each, names) for each in front), console)


def _front_row(prompt: FrontPrompt, objectives: list[str]) -> list[str]:
    """Write a prompt's means. An objective says its rows where they are not those of the reward."""
    fewer = {name: rows for name, rows in prompt["objective_rows"].items() if rows != prompt["rows"]}
    means = (mean_text(prompt["objectives"].get(name), fewer.get(name)) for name in objectives)
    return [prompt["candidate_id"], mean_text(prompt["reward"], prompt["rows"]), *means]


def _spending_fields(usage: SessionUsage) -> list[tuple[str, str]]:
    from synth_deploy.search.costs.spending import cost_text, dollars_text

    cost, limit = usage["cost"], usage["max_cost"]
    rollouts = f"{usage['rollouts']:,} of {usage['max_rollouts']:,} rollouts"
    fields = [
        ("Spent", f"{rollouts}, {usage['proposer_calls']:,} proposer calls"),
        ("Cost", cost_text(cost) + (f" of at most {dollars_text(limit)}" if limit else "")),
    ]
    for label, models in (("  Task", cost["task"]), ("  Proposer", cost["proposer"])):
        for each in models:
            tokens = f"{each['input_tokens']:,} tokens in, {each['output_tokens']:,} out"
            fields.append((label, f"{cost_text(each)} for {each['model']} ({tokens})"))
    return fields


def watch_to_results(session: Session, as_json: bool) -> None:
    """For the command that started it. With `as_json`, the last line is the results, however it stops."""
    try:
        watch_session(session, to=stderr() if as_json else stdout())
    finally:
        if as_json:
            with suppress(SessionError):  # The hosted service may have none until the end.
                print_json(session.results())


def watch_session(
    session: Session, *, as_json: bool = False, pause_on_interrupt: bool = True, to: Console | None = None
) -> None:
    """Follow a session until it stops. Raises `SessionError` unless it completed or somebody paused it."""
    from synth_deploy.sessions.session import unfinished

    console = to or stdout()
    try:
        if pause_on_interrupt and session.status().get("runner") == "platform":
            later = f"synth-deploy session resume {session.session_id}"
            say(stderr(), (f"Ctrl-C pauses it. To go on with no command open: {later}", "dim"))
        status = _follow(session, print_json) if as_json else show_progress(session, console)
    except (KeyboardInterrupt, Terminated):
        _leave(session, pause_on_interrupt)
        raise
    if status["status"] == "paused" and not status.get("detail"):
        say(stderr(), f"The session is paused. To go on: synth-deploy session resume {session.session_id}")
    elif status["status"] != "completed":
        raise unfinished(status)
    elif not as_json:
        show_outcome(session, console)


def show_progress(session: Session, console: Console) -> Status:
    """Show a session's progress until it stops, and return its status."""
    from rich.live import Live

    def print_event(event: Event) -> None:
        if event["event"] == "notice":
            say(console, (str(event.get("message")), "yellow"))
        elif event["event"] == "generation_complete" and not console.is_interactive:
            say(console, generation_text(event))

    if not console.is_interactive:
        return _follow(session, print_event)
    with Live(console=console, transient=True) as live:
        return _follow(session, print_event, lambda status: live.update(_panel(session, status, console)))


def show_outcome(session: Session, console: Console) -> None:
    """Show a completed session's results, and how to get its report."""
    show_results(session.results(), console)
    say(console, (f"For the whole report: synth-deploy session report {session.session_id}", "dim"))


def _follow(
    session: Session,
    on_event: Callable[[Event], None],
    on_status: Callable[[Status], None] = lambda _: None,
) -> Status:
    """Pass on a session's events until it stops, and return its last status.

    The status is polled as well, since a hosted stream does not tell of a pause.
    """
    arrived: queue.SimpleQueue[Event | None] = queue.SimpleQueue()

    def read() -> None:
        for event in session.stream(through_pauses=False):
            arrived.put(event)

    on_status(status := session.status())
    looked, last_error = time.monotonic(), ""
    reading = in_background(read)
    reading.add_done_callback(lambda _: arrived.put(None))
    while True:
        stopped = status["status"] not in ("pending", "running")
        try:
            if (event := arrived.get(timeout=_LAST_EVENTS_SECONDS if stopped else _LOOK_SECONDS)) is None:
                reading.result()  # Raises what ended the stream, if anything did.
                break
            last_error = str(event.get("message") or event) if event["event"] == "error" else last_error
            on_event(event)
        except queue.Empty:
            if stopped:
                break
        if time.monotonic() - looked >= _LOOK_SECONDS:
            on_status(status := session.status())
            looked = time.monotonic()
    status = session.status()
    return {"detail": last_error, **status} if status["status"] == "failed" else status


def _panel(session: Session, status: Status, console: Console) -> RenderableType:
    from rich.console import Group
    from rich.progress_bar import ProgressBar

    progress = status.get("progress")
    parts: list[RenderableType] = [
        styled((status["session_id"], "bold"), f"  {status['status']}"),
        styled(_progress(status)),
    ]
    if progress:
        total, done = progress.get("total_generations"), progress.get("generation")
        parts += [ProgressBar(total or None, done or 0, width=48), styled()]
        with suppress(SessionError):  # The hosted service may have no results until the end.
            results = session.results()
            if rewards := [reward for _, reward in curve(results)]:
                parts.append(styled((_curve(rewards, console), "cyan")))
            lines = styled(*_best_prompt(results, "Best so far")).wrap(console, console.width)
            parts += [*lines[:_PROMPT_LINES], styled("[...]" if len(lines) > _PROMPT_LINES else "")]
    return Group(*parts)


def _leave(session: Session, pause: bool) -> None:
    if session.status()["status"] != "running":
        return
    if pause:
        session.pause()
        say(stderr(), f"\nPaused. To go on: synth-deploy session resume {session.session_id} --watch")
    else:
        say(stderr(), f"\nThe session runs on. To stop it: synth-deploy session pause {session.session_id}")


def _progress(status: Status) -> str:
    if not (progress := status.get("progress")):
        return ""
    parts = []
    if status.get("algorithm") != "eval":
        parts.append(f"generation {progress.get('generation')} of {progress.get('total_generations')}")
    if budget := progress.get("max_rollouts"):
        parts.append(f"{progress['rollouts']:,} of at most {budget:,} rollouts")
    if best := _best_text(progress):
        parts.append(f"best reward {best}")
    return ", ".join(parts)


def _best_text(progress: Progress) -> str:
    """Write the best reward so far, or nothing if there is none."""
    best = progress.get("best_reward")
    return "" if best is None else mean_text(best, progress.get("best_rows"))


def _curve(rewards: list[float], console: Console) -> str:
    """Write the first reward and the last, with bars between them. A long run is sampled evenly."""
    low, high = min(rewards), max(rewards)
    sampled = rewards[:: 1 + len(rewards) // _MOST_BARS]
    bars = "".join(_BARS[round(7 * change(low, reward) / (change(low, high) or 1))] for reward in sampled)
    between = bars if console.encoding.startswith("utf") else "to"
    return f"{figure(rewards[0], rewards[-1])} {between} {figure(rewards[-1], rewards[0])}"
