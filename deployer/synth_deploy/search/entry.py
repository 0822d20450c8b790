"""What sessions ask of the search: plan one, run one to its verdict, and say what one has spent."""

import importlib.util
from collections.abc import Callable
from dataclasses import asdict, replace

from synth_deploy.common.errors import SessionError
from synth_deploy.contract.client import TaskClient
from synth_deploy.contract.json_values import Json, section
from synth_deploy.contract.masking import Mask
from synth_deploy.contract.rollouts import task_name
from synth_deploy.runtime.deployment import REVISION_HEADER, Description
from synth_deploy.search import progress, verdict
from synth_deploy.search.algorithms import Gepa, Mipro
from synth_deploy.search.costs.budget import Budget
from synth_deploy.search.costs.spending import ESTIMATE_NOTE
from synth_deploy.search.earlier import EarlierSession
from synth_deploy.search.estimate import cost_remarks
from synth_deploy.search.excerpts import excerpt
from synth_deploy.search.generations import Search
from synth_deploy.search.journal import (
    Choice,
    HopelessError,
    Journal,
    JournalReader,
    TaskSnapshot,
    revisions_of,
)
from synth_deploy.search.plan import Plan, make_plan
from synth_deploy.search.prompts import Prompts, Scorer
from synth_deploy.search.proposer.chat import Chat
from synth_deploy.search.proposer.endpoint import find_endpoint
from synth_deploy.search.proposer.in_task import TaskProposer
from synth_deploy.search.proposer.proposer import Ask, Proposer
from synth_deploy.search.request import SessionRequest
from synth_deploy.search.rollouts import PATIENCE_SECONDS, RolloutQueue, RolloutRunner
from synth_deploy.search.rows import EarlierRows, Splits
from synth_deploy.search.selection import Selection
from synth_deploy.search.variables import Variables, own_keys, variable

Connect = Callable[..., TaskClient]
"""Takes the keyword arguments of `TaskClient`."""

_QUICK_ANSWER_SECONDS = 10
_GUIDANCE_CHARACTERS = 6000


def obstacle(request: SessionRequest, variables: Variables = variable) -> SessionError | None:
    """Return what this process lacks to run such a session, if anything."""
    try:
        if not request.proposes_in_task:
            find_endpoint(request, variables)
    except SessionError as error:
        return error
    if importlib.util.find_spec("genai_prices") is None:
        return SessionError(
            "The optimizer needs the package genai-prices, which is not installed.",
            hint="Run: pip install 'synth-deploy[optimize]'",
        )
    return None


def plan_session(
    request: SessionRequest,
    connect: Connect,
    checked: Description,
    patience: float,
    earlier: EarlierSession | None = None,
) -> Json:
    """Make a first plan, to show. The session plans again at its start, with the rows' content."""
    timeout = max(_QUICK_ANSWER_SECONDS, 12 * patience)
    with connect(patience=patience, timeout=timeout) as client:
        plan, _ = make_plan(request, client.program(), Splits(client), earlier.rows if earlier else None)
    remarks = [*cost_remarks(request, plan, checked), *(earlier.warnings if earlier else [])]
    return asdict(replace(plan, remarks=remarks))


def optimize(
    request: SessionRequest,
    connect: Connect,
    variables: Variables,
    at_once: int,
    journal: Journal,
    earlier: EarlierSession | None = None,
) -> Json:
    """Connect to a session's task and proposer, run the session to its end, and return its results."""
    endpoint = None if request.proposes_in_task else find_endpoint(request, variables)
    with connect(patience=PATIENCE_SECONDS) as client:
        mask = Mask([endpoint.key if endpoint else "", client.url, *own_keys()])
        chat = Chat(endpoint, journal.check) if endpoint else TaskProposer(client, journal)
        return run_search(request, client, chat, mask, at_once, journal, earlier)


def run_search(
    request: SessionRequest,
    client: TaskClient,
    chat: Ask,
    mask: Mask,
    at_once: int,
    journal: Journal,
    earlier: EarlierSession | None = None,
) -> Json:
    """Search for a better prompt from where the journal stands, and judge it on the held-out rows."""
    task = journal.find(TaskSnapshot) or _begin(request, client, journal, earlier)
    plan = Plan.read(journal.plan)
    budget = Budget(journal, plan.budget, plan.max_cost, plan.price_list)
    prompts, selection = Prompts(plan, journal), Selection(plan)
    announcer = progress.Progress(plan, journal, prompts, selection)
    with RolloutQueue(RolloutRunner(client, journal, budget, mask), at_once) as queue:
        scorer = Scorer(plan, task, request.fields()["policy"], queue)
        if not (choice := journal.find(Choice)):
            is_gepa = request.algorithm == "gepa"
            algorithm = Gepa(plan, prompts, selection) if is_gepa else Mipro(plan, prompts)
            proposer = Proposer(chat, plan.prompt_program, journal, budget, mask)
            with budget.keeping_back(plan.reserve):
                choice = Search(plan, prompts, scorer, selection, algorithm, proposer, announcer).run()
                queue.drain()
            if choice.best == prompts.seed.id and choice.reason == "budget":
                _require_a_fair_search(plan, prompts, journal, budget.rollouts)
            journal.record("choice", choice)
        best = judged = prompts.by_id[choice.best]
        results = announcer.results(best)
        if best is prompts.seed and choice.reason == "perfect":
            heldout = verdict.nothing_to_compare(best)
        else:
            before, after, dropped = verdict.score_heldout(plan, prompts, best, scorer, client)
            if dropped:
                message = (
                    f"Held-out rows that are now training rows, and are left out of the verdict: {dropped}."
                )
                journal.announce("notice", {"message": message}, results, dropped)
            announcer.announce_scores([before, after], results, heldout=True)
            heldout, judged = verdict.compare(plan, selection, before, after), after if after.scores else best
    requirements = verdict.requirement_results(selection, judged)
    if missed := [each["requirement"] for each in requirements if not each["met"]]:
        heldout["summary"] += f" No prompt was found that meets {' and '.join(missed)}."
    return results | {"heldout": heldout, "requirements": requirements}


def account(journal: JournalReader, results: Json, completed: bool) -> Json:
    """Return what a session has spent, and what the reader of its results should know."""
    usage = progress.usage(journal)
    history = results.get("history", []) if completed else None
    revisions = revisions_of(each.outcome for each in journal.rollouts.values() if each.outcome)
    return {"revisions": revisions, "usage": usage, "notes": list(progress.notes(journal, usage, history))}


def _begin(
    request: SessionRequest, client: TaskClient, journal: Journal, earlier: EarlierSession | None
) -> TaskSnapshot:
    """Settle a session's plan and rows before its first rollout. Later runs find both in the journal."""
    before = earlier.rows if earlier else EarlierRows()
    answer = client.send("/program")
    program, splits = client.json(answer, "/program"), Splits(client)
    plan, rows = make_plan(request, program, splits, before)
    notes = []
    if shown := journal.plan and Plan.read(journal.plan):
        # The task may have changed since the budget was shown. That budget holds all the same.
        if plan.budget > shown.budget:
            limited = request.model_copy(update={"max_rollouts": shown.budget})
            plan, rows = make_plan(limited, program, splits, before)
        elif len(plan.heldout) < len(shown.heldout) or plan.train_size < shown.train_size:
            notes.append(
                f"Some rows may be the same under other ids, so the search has {plan.train_size:,} "
                f"and {len(plan.heldout)} others are held out."
            )
            journal.announce("notice", {"message": notes[0]}, {})
    journal.save_plan(asdict(plan))
    if earlier:
        reused = earlier.results_that_hold(plan.prompt_program, request.fields()["policy"], rows)
        for key, rollout in reused.items():
            journal.record(key, rollout, rollout.outcome.details() if rollout.outcome else None)
        notes += [
            f"Results of the earlier session that still hold, and are not paid for again: {len(reused)}.",
            *earlier.warnings,
        ]
    info = client.task_info()
    task = TaskSnapshot(
        name=task_name(info),
        rows=rows,
        guidance=_guidance(info),
        searched_before=list(before.searched),
        held_out_before=list(before.held_out),
        verdicts_before=earlier.verdicts if earlier else 0,
        notes=notes,
        revision=answer.headers.get(REVISION_HEADER),
    )
    return journal.record("task", task)


def _guidance(task_info: Json) -> str:
    """Collect the description and the `proposal_guidance` of a task's `/task_info`, as text."""
    places = (task_info, section(task_info, "task"), section(task_info, "metadata"))
    found = (place.get(name) for name in ("description", "proposal_guidance") for place in places)
    return "\n".join(dict.fromkeys(excerpt(each, _GUIDANCE_CHARACTERS) for each in found if each))


def _require_a_fair_search(plan: Plan, prompts: Prompts, journal: Journal, paid: int) -> None:
    """Refuse to call the seed prompt the best if the budget ran out before others had a fair chance."""
    lost = paid - sum(len(each.scores) for each in prompts)
    if 4 * lost >= paid > 0:
        raise HopelessError(
            "Failed rollouts used up the budget before a better prompt was found.",
            hint="Create a new session.",
        )
    if plan.max_cost and not any(each.scores for each in prompts if each is not prompts.seed):
        usages = (usage for each in journal.rollouts.values() for usage in each.usage)
        raise HopelessError(
            f"${plan.max_cost:g} is too little to try a new prompt and check it on held-out rows.",
            detail=ESTIMATE_NOTE if any(each.get("estimated_calls") for each in usages) else "",
            hint="Create a session with a higher --max-cost.",
        )
