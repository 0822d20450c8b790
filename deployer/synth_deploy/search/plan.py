"""A session's plan: which rows it uses, how long it searches, and the most that this can cost."""

import math
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Self

from synth_deploy.common.errors import UsageError
from synth_deploy.contract.json_values import Json
from synth_deploy.search.costs.prices import PriceList
from synth_deploy.search.program import Program
from synth_deploy.search.request import SessionRequest
from synth_deploy.search.rows import EarlierRows, Splits, choose_rows

FIRST_STAGE_ROWS = 16
"""Every new prompt runs on this many rows. Only those that keep up run on more."""
MOST_FIRST_ROWS = 64
_FEWEST_ROWS = 8
_RACE_ROWS, _MOST_RACE_ROWS = 48, 100
_TRAIN_ROWS = 1000
_HELDOUT_ROWS, _FEWEST_HELDOUT_ROWS = 100, 10
_POPULATION = {"gepa": 2, "mipro": 3}
_GENERATIONS, _FEWEST_GENERATIONS, _MOST_GENERATIONS = 6, 5, 100
_ROOM_FOR_RETRIES = 1.1


@dataclass(frozen=True)
class Plan:
    """The rows, sizes and limits of one session. It is stored with the session's record."""

    program: Json
    train_split: str
    train: list[str]
    heldout_split: str
    heldout: list[str]
    generations: int
    population: int
    """How many new prompts each generation has."""
    candidates: int
    """The most instructions that MIPRO proposes for each module."""
    budget: int
    """The most rollouts that the session may pay for."""
    train_size: int = 0
    """How many training rows there are, of which `train` may be a sample."""
    race_rows: int = _RACE_ROWS
    patience: int | None = None
    """This many generations without a gain end the search. None if the user asked for all of them."""
    model: str = ""
    goal: str = ""
    protect: list[str] = field(default_factory=list)
    require: list[str] = field(default_factory=list)
    max_cost: float | None = None
    prices: dict[str, list[float]] = field(default_factory=dict)
    providers: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, stored: Json) -> Self:
        """Make a plan from its stored fields. Those that it lacks get their defaults."""
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})

    @cached_property
    def prompt_program(self) -> Program:
        return Program(self.program, self.protect)

    @property
    def price_list(self) -> PriceList:
        return PriceList(self.prices, self.providers)

    @property
    def first_rows(self) -> int:
        """How many rows the seed prompt runs on at first. Half of a small split stays new for the race."""
        return min(max(len(self.train) // 2, FIRST_STAGE_ROWS), MOST_FIRST_ROWS, len(self.train))

    @property
    def fewest_rows(self) -> int:
        """A new prompt is proposed only if the budget can run it on this many rows."""
        return min(_FEWEST_ROWS, len(self.train))

    @property
    def reserve(self) -> int:
        """The rollouts that the search must leave for the verdict."""
        return 2 * len(self.heldout)

    def describe(self) -> str:
        """Write the budget and the remarks, as they are shown before a session starts."""
        proof = (
            f"{len(self.heldout)} held-out {self.heldout_split!r} rows" if self.heldout else "none held out"
        )
        dollars = f" and ${self.max_cost:g}" if self.max_cost else ""
        prompts = f"{self.generations} x {self.population} prompts"
        rows = f"{self.train_size or len(self.train):,} training rows"
        budget = f"Budget: at most {self.budget:,} rollouts{dollars} ({prompts} on {rows}; {proof})."
        return "\n".join([budget, *self.remarks])


def make_plan(
    request: SessionRequest, described: Json, splits: Splits, earlier: EarlierRows | None
) -> tuple[Plan, dict[str, Json]]:
    """Plan a session. `described` is the task's `/program`. With `earlier`, the rows are returned too."""
    program = Program.checked(described, request.start_prompt, request.protect or ())
    options, modules = request.search, len(program.targets)
    rows = choose_rows(splits, options.evaluation, _TRAIN_ROWS, _most_heldout(request), earlier)
    plan = Plan(
        program=program.described,
        train_split=rows.train_split,
        train=rows.train,
        heldout_split=rows.heldout_split,
        heldout=rows.heldout,
        generations=options.generations or _GENERATIONS + 2 * (modules - 1),
        population=options.population_size or _POPULATION[request.algorithm],
        candidates=0,
        budget=0,
        train_size=rows.train_size,
        race_rows=min(_RACE_ROWS, len(rows.train)),
        patience=None if options.generations else 2 + modules,  # Generations go round the modules.
        model=request.policy.model,
        goal=request.goal or "",
        protect=request.protect or [],
        require=request.require or [],
        max_cost=request.max_cost,
        prices=request.fields().get("prices", {}),
        providers=[model.provider for model in (request.policy, request.proposer) if model],
    )
    if request.max_rollouts:
        plan = _fitted(plan, request.max_rollouts, has_fixed_length=bool(options.generations))
    if options.num_candidates and not options.population_size:  # Two of three slots are for instructions.
        slots = 1.5 * options.num_candidates * modules / min(plan.generations, plan.patience or math.inf)
        plan = replace(plan, population=max(plan.population, math.ceil(slots)))
    plan = replace(
        plan,
        candidates=options.num_candidates or plan.generations * plan.population,
        budget=request.max_rollouts or _most_needed(plan),
    )
    _require_room(plan)
    return plan, rows.rows


def _most_heldout(request: SessionRequest) -> int:
    """Limit the held-out rows so that the verdict takes a fifth of the budget, or half for named rows."""
    named, limit = len(request.search.evaluation.heldout_seeds or ()), request.max_rollouts
    if not limit:
        return named or _HELDOUT_ROWS
    return min(named or _HELDOUT_ROWS, max(limit // (4 if named else 10), _FEWEST_HELDOUT_ROWS))


def _fitted(plan: Plan, max_rollouts: int, *, has_fixed_length: bool) -> Plan:
    """Fit a plan to a limit. A larger one buys more generations and longer races, in equal measure."""
    racing, contenders = max(max_rollouts - plan.reserve - plan.first_rows, 1), plan.population + 1
    rows = racing / (plan.generations * contenders) if has_fixed_length else 1.6 * math.sqrt(racing)
    race_rows = min(max(round(rows), FIRST_STAGE_ROWS), _MOST_RACE_ROWS, len(plan.train))
    if has_fixed_length:
        return replace(plan, race_rows=race_rows)
    # At its cheapest, a generation runs one prompt on all of its rows.
    cheapest = race_rows + plan.population * min(FIRST_STAGE_ROWS, race_rows)
    generations = min(max(math.ceil(racing / cheapest), _FEWEST_GENERATIONS), _MOST_GENERATIONS)
    return replace(plan, race_rows=race_rows, generations=generations)


def _most_needed(plan: Plan) -> int:
    """Count the rollouts of a search in which no prompt drops out of a race, with room for retries."""
    prompts = plan.generations * plan.population
    needed = plan.first_rows + (prompts + plan.generations) * plan.race_rows
    every_prompt_on_every_row = (1 + prompts) * len(plan.train)
    return round((min(needed, every_prompt_on_every_row) + plan.reserve) * _ROOM_FOR_RETRIES)


def _require_room(plan: Plan) -> None:
    """Refuse a budget that cannot pay for one new prompt and the verdict."""
    if plan.budget < (least := min(FIRST_STAGE_ROWS, len(plan.train)) + plan.fewest_rows + plan.reserve):
        raise UsageError(
            f"{plan.budget} rollouts are too few to try one new prompt "
            f"and check it on {len(plan.heldout)} held-out rows.",
            hint=f"Raise --max-rollouts to at least {least}, or choose fewer rows with --heldout-seeds.",
        )
