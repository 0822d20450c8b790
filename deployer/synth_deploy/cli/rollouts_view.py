"""What each action of `synth-deploy rollouts` does and prints."""

import json
import sys
import textwrap
from pathlib import Path

from synth_deploy.cli.output import (
    print_fields,
    print_json,
    print_result,
    print_table,
    say,
    stderr,
    stdout,
    time_text,
)
from synth_deploy.common.home import private_file
from synth_deploy.common.wording import count_text, figure
from synth_deploy.contract.json_values import Json, section
from synth_deploy.contract.model_calls import (
    ModelCall,
    TranscriptMessage,
    call_facts,
    calls_of,
    conversation,
    usage_of,
)
from synth_deploy.contract.rollouts import reward_of
from synth_deploy.deploying.deployment import BaseDeployment
from synth_deploy.operations.rollouts.export import read_exports, write_csv, write_json_lines
from synth_deploy.operations.rollouts.reader import Rollout
from synth_deploy.operations.rollouts.selection import RolloutFilter, Subject, newest_rollouts
from synth_deploy.operations.rollouts.single import cancel_rollout, read_request, read_result
from synth_deploy.search.excerpts import cut


def list_rollouts(deployment: BaseDeployment, selection: RolloutFilter, limit: int, as_json: bool) -> None:
    """Print the newest rollouts that pass the filter."""
    newest = newest_rollouts(deployment, selection, limit + 1)
    if as_json:
        print_json([rollout._asdict() | subject._asdict() for rollout, subject in newest[:limit]])
    elif newest:
        rows = [_table_row(*each) for each in newest[:limit]]
        print_table(list(rows[0]), (list(each.values()) for each in rows))
    else:
        say(stdout(), "No rollouts.")
    if len(newest) > limit:
        say(stderr(), (f"These are the newest {limit:,}. --limit shows more.", "dim"))


def export_rollouts(
    deployment: BaseDeployment, selection: RolloutFilter, out: Path | None, as_csv: bool, as_json: bool
) -> None:
    """Write the rollouts that pass the filter as JSON lines or CSV, to a private file or to stdout."""
    write = write_csv if as_csv or (out and out.suffix.lower() == ".csv") else write_json_lines
    if out is None:
        write(read_exports(deployment, selection), sys.stdout.buffer)
        return
    with private_file(out) as file:
        count = write(read_exports(deployment, selection), file)
    said = f"Wrote {count_text(count, 'rollout')} to {out}."
    print_result(as_json, {"file": str(out), "rollouts": count}, said)


def show_one(deployment: BaseDeployment, rollout_id: str, as_text: bool, as_json: bool) -> None:
    """Print one rollout, as text for a terminal or else as JSON."""
    result = read_result(deployment, rollout_id)
    if as_text and not as_json:
        _show_rollout(result, Subject.of(read_request(deployment, rollout_id)))
    else:
        print(json.dumps(result, indent=None if as_json else 2))


def cancel_one(deployment: BaseDeployment, rollout_id: str, as_json: bool) -> None:
    """Cancel one rollout, and print how it ended."""
    end = cancel_rollout(deployment, rollout_id)
    late = "" if end["status"] == "terminated" else " It had ended already."
    print_result(as_json, end, f"{rollout_id} is {end['status']}.{late}")


def _table_row(rollout: Rollout, subject: Subject) -> dict[str, str | None]:
    """One rollout's cells in the list, by heading."""
    return {
        "ID": rollout.rollout_id,
        "STATE": rollout.state,
        "REWARD": None if rollout.reward is None else figure(rollout.reward),
        "ROW": subject.row,
        "PROMPT": subject.prompt_id and f"{subject.prompt_id} {cut(subject.prompt_text, 30)}",
        "SESSION": subject.session,
        "SECONDS": f"{rollout.seconds:.2f}" if rollout.seconds else None,
        "ATTEMPTS": str(rollout.attempts),
        "SUBMITTED": time_text(rollout.created_at),
        "DETAIL": cut(rollout.detail.strip().rpartition("\n")[2], 80),  # A traceback ends with its cause.
    }


def _show_rollout(result: Json, subject: Subject) -> None:
    """Print a rollout as text: its facts, prompt, model calls and feedback."""
    ours = section(result, "synth_deploy")
    say(stdout(), (str(result["rollout_id"]), "bold"), f" is {result['status']}")
    fields = {
        "Reward": reward_of(result) if result["status"] == "completed" else None,
        "Row": subject.row,
        "Session": subject.session,
        "Revision": ours.get("revision"),
        "Attempts": ours.get("attempts"),
        "Seconds": ours.get("seconds"),
    }
    print_fields(fields.items())
    _print_block("Cause", result.get("status_detail"))
    _print_block(f"Prompt {subject.prompt_id}", subject.prompt_text)
    for number, (call, messages) in enumerate(conversation(calls := calls_of(result)), 1):
        _show_call(number, call, messages)
    if (unlisted := sum(each["calls"] for each in usage_of(result)) - len(calls)) > 0:
        say(stdout(), (f"\n{count_text(unlisted, 'more call')} counted, and not kept.", "dim"))
    _print_block("Summary", result.get("summary"))
    _print_block("Feedback", result.get("actionable_side_info") or result.get("feedback"))
    say(stdout(), ("\n--json gives the whole result.", "dim"))


def _show_call(number: int, call: ModelCall, messages: list[TranscriptMessage]) -> None:
    """Print one model call, less the messages that an earlier call has shown."""
    facts = f" at {call['host']}, {', '.join(call_facts(call))}"
    say(stdout(), (f"\nCall {number}: {call['model']}", "bold"), (facts, "dim"))
    if (repeated := len(call.get("messages", [])) + ("reply" in call) - len(messages)) > 0:
        say(stdout(), (f"  (the {count_text(repeated, 'message')} above)", "dim"))
    for message in messages:
        say(stdout(), (f"  {message['role']}\n", "cyan"), textwrap.indent(message["content"], "    "))


def _print_block(title: str, value: object) -> None:
    """Print a value under a title, unless it is empty."""
    if value:
        text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
        say(stdout(), (f"\n{title}\n", "bold"), textwrap.indent(text.rstrip(), "  "))
