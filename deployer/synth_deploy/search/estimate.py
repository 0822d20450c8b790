"""Estimates what a session will cost, from the model calls of the deployment's trial rollout."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from urllib.parse import urlsplit

from synth_deploy.contract.model_calls import ModelUsage, one_call
from synth_deploy.contract.rollouts import OWN_MODEL
from synth_deploy.runtime.deployment import Description
from synth_deploy.runtime.slot.model_names import PROVIDER_URLS
from synth_deploy.search.costs.budget import UnknownPriceError
from synth_deploy.search.costs.prices import (
    CHARACTERS_IN_A_TOKEN,
    PriceList,
    is_same_model,
    tokens_in,
    with_longer_prompt,
)
from synth_deploy.search.costs.spending import ESTIMATE_NOTE, dollars_text
from synth_deploy.search.plan import Plan
from synth_deploy.search.proposer.questions import MOST_EXAMPLE_CHARACTERS
from synth_deploy.search.request import Model, SessionRequest

# What a proposer reads and writes in one call, beside the prompt.
_QUESTION_TOKENS, _REPLY_TOKENS = 500, 500


def cost_remarks(request: SessionRequest, plan: Plan, checked: Description) -> Iterator[str]:
    """Yield the cost estimate to show before a session starts. Refuse a `--max-cost` that cannot hold."""
    trial, asked = checked.trial_usage, checked.trial_model or plan.model
    if ran := other_models(asked, [each["model"] for each in trial]):
        yield f"The task's trial called {ran}, not {asked}. It may ignore the session's model."
    elif trial and not is_same_model(plan.model, asked):
        yield f"The task's trial ran with {asked}. The estimate assumes that it uses {plan.model}."
        trial = [
            _sent_to(each, plan.model, _host(request.policy)) if is_same_model(asked, each["model"]) else each
            for each in trial
        ]
    if not (trial or plan.max_cost) or not find_spec("genai_prices"):
        return
    prices, proposals = plan.price_list, [] if request.proposes_in_task else _proposals(request, plan, trial)
    unpriced = [each for each in (*trial, *proposals) if prices.dollars([each]) is None]
    if unpriced and plan.max_cost:
        raise UnknownPriceError(unpriced[0])
    if trial:
        task = _range([trial, _at_its_longest(plan, trial)], plan.budget, prices)
        proposer = _range([[each] for each in proposals], plan.generations * plan.population, prices)
        rest = f"and {proposer} for the proposer" if proposals else "without the script's proposer"
        yield f"Estimated cost of the whole budget: {task} for the task {rest}, by how long the prompts grow."
    if any(each.get("estimated_calls") for each in trial):
        yield ESTIMATE_NOTE
    if unpriced:
        yield f"To give a price, in dollars for a million tokens: --price {unpriced[0]['model']}=INPUT,OUTPUT"


def other_models(asked: str, ran: Sequence[str]) -> str:
    """Name the models that ran, or return an empty text if the one that was asked for is among them."""
    if asked == OWN_MODEL or any(is_same_model(asked, each) for each in ran):
        return ""
    return ", ".join(sorted(set(ran)))


def _sent_to(usage: ModelUsage, model: str, host: str) -> ModelUsage:
    """Return the same tokens as if another model had been called."""
    moved = usage | {"model": model, "host": host}
    moved.pop("answered_by", None)
    moved.pop("stated_dollars", None)
    return moved


def _at_its_longest(plan: Plan, trial: Sequence[ModelUsage]) -> list[ModelUsage]:
    """Return the trial's usage with the longest prompt allowed. A grader does not read that prompt."""
    program = plan.prompt_program
    longest = sum(map(program.longest, program.targets))
    readers = [each for each in trial if is_same_model(plan.model, each["model"])] or trial
    return [with_longer_prompt(each, longest) if each in readers else each for each in trial]


def _proposals(request: SessionRequest, plan: Plan, trial: Sequence[ModelUsage]) -> list[ModelUsage]:
    """Return the usage of the smallest and of the largest call that the proposer is likely to get."""
    model, program = request.proposer or request.policy, plan.prompt_program
    most_read = MOST_EXAMPLE_CHARACTERS // CHARACTERS_IN_A_TOKEN
    sizes = (
        (
            min(map(len, program.seed_candidate.values())),
            min(plan.first_rows * tokens_in(trial), most_read // 2),
        ),
        (max(map(program.longest, program.targets)), most_read),
    )
    calls = [
        one_call(
            model.model,
            _host(model),
            _QUESTION_TOKENS + characters // CHARACTERS_IN_A_TOKEN + examples,
            _REPLY_TOKENS + characters // CHARACTERS_IN_A_TOKEN,
        )
        for characters, examples in sizes
    ]
    return [_priced_as_in(trial, each) for each in calls]


def _priced_as_in(trial: Sequence[ModelUsage], call: ModelUsage) -> ModelUsage:
    """Give a future call what the trial showed of its model: which model answers, or the stated cost."""
    for seen in trial:
        if is_same_model(call["model"], seen["model"]):
            if "answered_by" in seen:
                call["answered_by"] = seen["answered_by"]
            if "stated_dollars" in seen:
                call["stated_dollars"] = seen["stated_dollars"] * tokens_in([call]) / (tokens_in([seen]) or 1)
    return call


def _host(model: Model) -> str:
    return urlsplit(model.base_url or PROVIDER_URLS.get(model.provider, "")).hostname or ""


def _range(ends: Sequence[Sequence[ModelUsage]], count: int, prices: PriceList) -> str:
    amounts = (None if each is None else each * count for each in map(prices.dollars, ends))
    return " to ".join(dict.fromkeys(map(dollars_text, amounts)))
