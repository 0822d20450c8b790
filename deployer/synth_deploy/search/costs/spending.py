"""Adds up what a session's rollouts and proposals have cost, by model."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from urllib.parse import urlsplit

from synth_deploy.contract.json_values import Json, section
from synth_deploy.contract.model_calls import ModelUsage, may_have_unseen_calls, summed, usage_of
from synth_deploy.contract.model_formats import read_usage
from synth_deploy.search.costs.prices import PriceList, is_same_model, tokens_in, total
from synth_deploy.search.journal import JournalReader
from synth_deploy.search.shapes import Cost, ModelCost

ESTIMATE_NOTE = (
    "Some of the task's model calls gave no token counts. Their cost is estimated, with any reasoning that "
    "they may hide, and can be many times the bill. To have a stream counted exactly, send "
    'stream_options={"include_usage": True}.'
)


def rollout_usage(result: Json, policy: Json) -> list[ModelUsage]:
    """Return the model calls that a rollout paid for.

    Where none was recorded, the `usage` that the task reports counts as the policy's. If it reports none
    and its calls could not be watched, it gets one uncounted call, so that its cost is unknown and not zero.
    With `--allow-unseen-calls`, the same holds when only other models, such as a grader, were recorded.
    """
    recorded = usage_of(result)
    is_policy_seen = any(is_same_model(policy.get("model", ""), each["model"]) for each in recorded)
    if is_policy_seen or (recorded and not may_have_unseen_calls(result)):
        return recorded
    host = urlsplit(policy.get("base_url", "")).hostname or ""
    usage = read_usage(policy.get("model", ""), host, [{"usage": section(result, "usage")}])
    is_unknown = may_have_unseen_calls(result) and result.get("status", "completed") == "completed"
    return [*recorded, usage] if is_unknown or not usage["uncounted_calls"] else recorded


def spending(journal: JournalReader, prices: PriceList) -> Cost:
    """Add up the cost of a journal's entries, for the task and for the proposer."""
    task = by_model((usage for each in list(journal.rollouts.values()) for usage in each.usage), prices)
    replies = [usage for each in journal.proposals for usage in each.usage]
    if replies:  # A call whose reply was lost is estimated to be as large as the largest.
        lost = max(replies, key=lambda each: tokens_in([each])) | {"uncounted_calls": 1, "estimated_calls": 1}
        replies += [lost] * sum(each.is_unanswered for each in journal.proposals)
    proposer = by_model(replies, prices)
    cost = Cost(dollars=total(each["dollars"] for each in task + proposer), task=task, proposer=proposer)
    if any(each.get("estimated") for each in task + proposer):
        cost["estimated"] = True
    return cost


def by_model(usages: Iterable[ModelUsage], prices: PriceList) -> list[ModelCost]:
    """Add up and price calls, with one line for each model that was asked for at each host."""
    groups: dict[tuple[str, str], list[ModelUsage]] = defaultdict(list)
    for usage in summed(usages):
        groups[usage["model"], usage["host"]].append(usage)
    return [_cost_of(model, group, prices) for (model, _), group in groups.items()]


def dollars_text(dollars: float | None, estimated: bool = False) -> str:
    """Format dollars for people: `$1.20`, `$0.0031`, `$1.20 (estimate)` or `unknown`."""
    if dollars is None:
        return "unknown"
    # One row can cost far less than $0.0001, and two such costs must still compare.
    places = max(4, 1 - math.floor(math.log10(dollars))) if 0 < dollars < 0.1 else 2
    text = f"${dollars:,.{places}f}"
    return f"{text} (estimate)" if estimated else text


def total_text(amounts: Sequence[float | None], estimated: bool = False) -> str:
    """Format the sum of some amounts. Unknown ones are counted beside it: `$1.20, and 2 of unknown cost`.

    It is just `unknown` if the known ones beside them add nothing.
    """
    unknown = amounts.count(None)
    known = dollars_text(sum(filter(None, amounts)), estimated)
    if unknown and not any(amounts):
        return "unknown"
    return f"{known}, and {unknown:,} of unknown cost" if unknown else known


def cost_text(cost: Cost | ModelCost) -> str:
    """Format a cost's dollars for people, marked if they rest on estimated tokens."""
    return dollars_text(cost["dollars"], cost.get("estimated", False))


def _cost_of(model: str, usages: list[ModelUsage], prices: PriceList) -> ModelCost:
    """Add up and price the calls to one model."""
    cost = ModelCost(
        model=model,
        calls=sum(each["calls"] for each in usages),
        input_tokens=sum(each["input_tokens"] for each in usages),
        output_tokens=sum(each["output_tokens"] for each in usages),
        dollars=prices.dollars(usages),
    )
    if any(each.get("estimated_calls") for each in usages):
        cost["estimated"] = True
    answered_by = {each.get("answered_by", model) for each in usages}
    if others := sorted(each for each in answered_by if not is_same_model(model, each)):
        cost["answered_by"] = others
    return cost
