"""Brings what earlier releases stored into today's format. No other module knows an older format.

Every stored record carries the number of its format. Release 0.1.0 wrote format 1. Release 0.2.0 wrote
format 2, but its records say 1 as well, so a migration tells those two apart by their fields.
"""

import hashlib
import itertools
import json
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from synth_deploy.common.errors import SynthDeployError
from synth_deploy.contract.model_calls import one_call

FORMAT = 3

Fields = dict[str, Any]
Migration = Callable[[Fields], Fields]

_migrations: dict[str, list[tuple[int, Migration]]] = defaultdict(list)


def upgrade(kind: str, record: Fields) -> Fields:
    """The fields of a stored record of this kind, in today's format and without the format's number."""
    if (found := record.pop("format")) > FORMAT:
        raise SynthDeployError(
            f"This record has format {found}, and this release reads format {FORMAT}.",
            hint="Upgrade synth-deploy.",
        )
    for target, migrate in _migrations[kind]:
        if found < target:
            record = migrate(record)
    return record


def migration(kind: str, to: int = 3) -> Callable[[Migration], Migration]:
    """Register a function that brings an older record of this kind up to format `to`."""

    def register(migrate: Migration) -> Migration:
        _migrations[kind].append((to, migrate))
        return migrate

    return register


# Deployments and rollouts


@migration("deployment")
def _upgrade_revisions(record: Fields) -> Fields:
    """Mark each revision as an earlier release's, and join the two halves of its task's settings."""
    for revision in record["revisions"]:
        revision["worker_format"] = 2
        revision["task"] |= revision["placement"].pop("task", {})
        revision.pop("own_files", None)
    return record


def older_settings(revision: Fields, session: Fields | None) -> Fields:
    """Infer the flags of a deploy by release 0.1.0, which saved none, from its revision and session."""
    defaults = {"concurrency": 32, "timeout": 300, "attempts": 3}
    limits = {name: revision[name] for name, default in defaults.items() if revision[name] != default}
    variables = {"env": revision["env"], "secrets": revision["secret_names"]}
    return {**limits, **(session or {}).get("settings", {}), **variables}


@migration("rollout")
def _drop_own_files(record: Fields) -> Fields:
    """Remove a field that only the first release's workers read."""
    record.pop("own_files", None)
    return record


@migration("tally")
def _list_usages(record: Fields) -> Fields:
    """Turn each day's sums by model into usages, which can be priced. Their host was not stored."""
    for day in record["days"].values():
        day["usages"] = [{"model": model, "host": "", **sums} for model, sums in day.pop("models").items()]
    return record


# Sessions and evaluations


@migration("session")
def _drop_link_concurrency(record: Fields) -> Fields:
    """Remove a limit that a runner now asks the deployment for."""
    link = record["link"] and {name: value for name, value in record["link"].items() if name != "concurrency"}
    return record | {"link": link}


def older_journal(session_id: str, read_shared_dict: Callable[[str], Fields]) -> Fields:
    """The entries of a journal that an earlier release stored as one shared dict."""
    return {key: entry for key, entry in read_shared_dict(f"journal-{session_id}").items() if key != "writer"}


def older_machine(query: Callable[..., list[Any]]) -> Iterator[tuple[str, bytes]]:
    """Turn the tables that releases 0.1.0 and 0.2.0 had in a machine's `sessions.db` into keys and values.

    A session becomes the documents that release 0.2.0 stored in a deployment, and is read as those are.
    `query` takes SQL and its values. The tables are left as they are.
    """
    if not query("SELECT 1 FROM sqlite_master WHERE name = 'journal'"):
        return

    def by_key(table: str, session_id: str) -> dict[str, Fields]:
        rows = query(f"SELECT key, body FROM {table} WHERE session = ? ORDER BY rowid", session_id)
        return {key: upgrade(table, json.loads(body)) for key, body in rows}

    def shared_dict(name: str, values: Fields) -> tuple[str, bytes]:
        document = {"format": 1, "values": values, "number": 0}
        return f"shared-{name}", zlib.compress(json.dumps(document).encode())

    yield from ((f"fact/{name}", value.encode()) for name, value in query("SELECT name, value FROM facts"))
    index, paid = {}, dict(query("SELECT session, sum(rollouts) FROM journal GROUP BY session"))
    for name in paid:
        if name.startswith("evaluation-"):  # This journal holds only the id of an unfinished evaluation.
            index[name] = by_key("journal", name)["unfinished"]["id"]
        else:
            yield shared_dict(f"journal-{name}", by_key("journal", name))
    for session_id, body in query("SELECT id, body FROM sessions"):
        record = _drop_link_concurrency(json.loads(body))
        record["rollouts"] = paid.get(session_id) or 0
        events = {f"event/{key}": event for key, event in by_key("events", session_id).items()}
        yield shared_dict(f"state-{session_id}", record | events)
        ids = [session_id, *([record["hosted"]["session_id"]] if record["hosted"] else [])]
        # An unfinished copy is not listed, since its session has moved on in the deployment.
        if not record.get("is_copy") or record["status"] in ("completed", "failed", "cancelled"):
            index |= {f"session/{each}": session_id for each in ids}
        if record["link"] and record["link"]["url"]:
            address = json.dumps(record["link"]).encode()
            yield from ((f"address/{each}", address) for each in ids)
            if not record.get("is_copy"):
                yield f"to-move/{session_id}", address
    yield shared_dict("sessions", index)


# Journals

Candidate = dict[str, str]
_MOST_COMBINATIONS = 20_000


def upgrade_journal(
    entries: Mapping[str, Fields], plan: Fields, seed: Candidate
) -> dict[str, tuple[Fields, Fields | None]]:
    """Return the entries to add or replace in a session's journal, each with its details.

    Before format 3 an entry had no type, and held its rollout's transcript. `seed` is the seed prompt.
    """
    old = {key: entry for key, entry in entries.items() if "type" not in entry}
    if "task" in old and "searched_before" not in old["task"]:
        old |= _prompts_of_format_1(old, plan, seed)
    upgraded: dict[str, tuple[Fields, Fields | None]] = {}
    for key, entry in old.items():
        if "tries" in entry:
            upgraded[key] = _typed_rollout(entry)
        elif key in ("task", "dialect"):
            upgraded[key] = entry | {"type": key}, None
    return upgraded | {key: (entry, None) for key, entry in _typed_search(old, plan).items()}


def _typed_rollout(entry: Fields) -> tuple[Fields, Fields | None]:
    """Move a rollout's feedback and transcript out of its entry, into details."""
    typed = entry | {"type": "rollout", "usage": _usage(entry) if entry["tries"] else []}
    if not entry.get("outcome"):
        return typed, None
    outcome = typed["outcome"] = dict(entry["outcome"])
    return typed, {
        "feedback": outcome.pop("feedback", None) or {},
        "transcript": outcome.pop("transcript", []),
    }


def _usage(entry: Fields) -> list[Any]:
    """Return an entry's model calls. Format 1 has a count of tokens alone, which has no price."""
    tokens = entry.get("outcome", entry).get("tokens", 0)
    is_paid = tokens or "reply" in entry
    return list(entry.get("usage", [one_call("not recorded", "", tokens, 0)] if is_paid else []))


def _typed_search(old: Mapping[str, Fields], plan: Fields) -> dict[str, Fields]:
    """Turn format 2's attempts, merges, history and choice into proposals, generations and a choice.

    A merge was put together by machine. It stays in the results, but the search does not go on from it.
    """
    history = old.get("history", {}).get("generations", [])
    typed: dict[str, Fields] = {}
    slots: Counter[int] = Counter()
    merged_from = {}
    attempts = {key: each for key, each in old.items() if each.keys() & {"number", "place", "reply"}}
    for key, attempt in sorted(attempts.items(), key=lambda pair: pair[1].get("place", 0)):
        origin, generation = attempt.get("origin", {}), attempt.get("generation", 0)
        if origin.get("is_merge"):
            merged_from[_prompt_id(attempt["candidate"])] = origin["parents"][0]
            generation = min(generation, len(history))
        parts = {name: each for name, each in origin.get("parts", {}).items() if each["demonstrations"]}
        typed[key] = {
            name: attempt[name] for name in attempt.keys() & {"calls", "cut_off", "problem", "candidate"}
        } | {
            "type": "proposal",
            "generation": generation,
            "slot": slots[generation],
            "usage": _usage(attempt),
            "parents": origin.get("parents", []),
            "failures": origin.get("shown", []),
            "instructions": {name: each["instruction"] for name, each in parts.items()},
            "demonstrations": {name: each["demonstrations"] for name, each in parts.items()},
        }
        slots[generation] += "candidate" in attempt
    for step in history:
        best, number = step["best"], step["generation"]
        while number == len(history) and "choice" not in old and best in merged_from:
            best = merged_from.pop(best)
        typed["history" if number == 1 else f"generation-{number}"] = {
            "type": "generation",
            "number": number,
            "rows": [],
            "best": best,
            "best_reward": step["best_reward"],
            "gained": True,
        }
    if choice := old.get("choice"):
        is_early = 0 < len(history) < plan["generations"]
        reason = "no gain" if choice.get("stopped_gaining") else "budget" if is_early else "finished"
        typed["choice"] = {"type": "choice", "best": choice["best"], "reason": reason}
    return typed


def _prompts_of_format_1(entries: Mapping[str, Fields], plan: Fields, seed: Candidate) -> dict[str, Fields]:
    """Add what format 2 has and format 1 lacks: the prompts, and each rollout's prompt and row."""
    added: dict[str, Fields] = {}
    for number, candidate in enumerate([seed, *_guess_prompts(entries, plan, seed)]):
        for row in (*plan["train"], *plan["heldout"]):
            if (key := _key("rollout", candidate, row)) in entries:
                added[key] = entries[key] | {"prompt": _prompt_id(candidate), "row": row}
                if row in plan["heldout"] and number:  # The search was over.
                    added["choice"] = {"best": _prompt_id(candidate)}
        if number:
            added[f"attempt-{number}"] = {
                "place": number,
                "generation": (number - 1) // plan["population"] + 1,
                "candidate": candidate,
                "origin": {"parents": [_prompt_id(seed)]},
            }
    return added


def _guess_prompts(entries: Mapping[str, Fields], plan: Fields, seed: Candidate) -> list[Candidate]:
    """Find the prompts that ran, by putting the proposer's replies into known prompts and trying the keys.

    MIPRO combined replies freely, and GEPA changed one module at a time.
    """
    texts = list(
        dict.fromkeys(_text_of_reply(each["reply"]) for each in entries.values() if each.get("reply"))
    )
    combined = itertools.product(*([text, *texts] for text in seed.values()))
    guesses = [dict(zip(seed, each, strict=True)) for each in itertools.islice(combined, _MOST_COMBINATIONS)]
    found = [seed]
    for known in found:
        for guess in (*guesses, *(known | {module: text} for module in seed for text in texts)):
            if guess not in found and any(_key("rollout", guess, row) in entries for row in plan["train"]):
                found.append(guess)
        guesses = []
    return found[1:]


def _text_of_reply(reply: str) -> str:
    """Take the prompt out of a proposer's reply as release 0.1.0 did, faults and all."""
    answer = reply.rpartition("</think>")[2]
    inside, closing, _ = (opened := answer.partition("```")[2]).rpartition("```")
    if not closing and not answer.lstrip().startswith("```"):
        return answer.replace("```", "").strip()
    return re.sub(r"\A[\w-]*\r?\n", "", inside if closing else opened).strip()


def _key(kind: str, *parts: object) -> str:
    """Make a journal's key as formats 1 and 2 did."""
    return f"{kind}-{hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]}"


def _prompt_id(candidate: Candidate) -> str:
    return _key("prompt", candidate)[:15]
