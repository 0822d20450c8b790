"""What the sessions API answers. Fields that may be missing are our own optimizer's additions."""

from typing import Any, Literal, NotRequired, TypedDict

SESSIONS_PATH = "/api/v1/online/sessions"

State = Literal["pending", "running", "paused", "completed", "failed", "cancelled"]
LIVE = ("running", "paused")
FINISHED = ("completed", "failed", "cancelled")

Candidate = dict[str, str]
Event = dict[str, Any]
"""The event's data, with its name under `event` and, where the service numbers events, its `id`."""


class Progress(TypedDict):
    """How far a session has come."""

    generation: int
    total_generations: int
    best_reward: float | None
    best_rows: NotRequired[int]
    """The rows that `best_reward` covers."""
    rollouts: NotRequired[int]
    max_rollouts: NotRequired[int | None]


class Status(TypedDict):
    """A session's state, as `status` and the API give it."""

    session_id: str
    status: State
    progress: NotRequired[Progress]
    algorithm: NotRequired[str]
    container_url: NotRequired[str]
    deployment: NotRequired[str | None]
    platform: NotRequired[str | None]
    runner: NotRequired[Literal["platform", "here"] | None]
    """Where it last started. `here` is the machine whose command started it."""
    created_at: NotRequired[str]
    models: NotRequired[list[str]]
    verdict: NotRequired[str | None]
    """A session's verdict, or those of an evaluation's later lines."""
    dollars: NotRequired[float | None]
    """None if the cost is unknown."""
    estimated: NotRequired[bool]
    detail: NotRequired[str | None]
    """Why the session failed, or stands still though nobody paused it."""
    hint: NotRequired[str | None]


class Message(TypedDict):
    role: str
    content: str


class Prompt(TypedDict):
    """A whole prompt, with its mean reward on the training rows that it ran on."""

    messages: list[Message]
    reward: float
    candidate: NotRequired[Candidate]
    objectives: NotRequired[dict[str, float | None]]
    """Means by training row: the task's objectives, `dollars`, `seconds` and `prompt_chars`."""


class HistoryStep(TypedDict):
    """The best prompt at the end of a generation."""

    generation: int
    best_reward: float


class RowRewards(TypedDict):
    task_id: str
    seed_reward: float | None
    best_reward: float | None


class ObjectiveChange(TypedDict):
    """An objective's mean by held-out row, for the seed prompt and the best one. None is unknown."""

    seed: float | None
    best: float | None
    seed_rows: int
    best_rows: int
    """The rows that each mean covers."""


class RequirementResult(TypedDict):
    requirement: str
    value: float | None
    met: bool


class Comparison(TypedDict):
    """The best prompt against the seed prompt, on rows that the search never saw."""

    verdict: Literal["gain", "no real gain", "not measured"]
    summary: str
    split: str | None
    rows: int
    seed_reward: NotRequired[float]
    best_reward: NotRequired[float]
    gain: NotRequired[float]
    interval: NotRequired[list[float]]
    objectives: NotRequired[dict[str, ObjectiveChange]]
    by_row: list[RowRewards]


class TriedPrompt(TypedDict):
    """One of the prompts that a search tried, without its text."""

    candidate_id: str
    parents: list[str]
    """The prompt that it was made from, and then any others that the proposer read."""
    generation: int
    rows: int
    failed_rows: int
    reward: float | None
    """The mean on its own rows, which other prompts may not have run on."""
    estimated_gain: float
    """Over the seed prompt: its parent's gain, plus its own over that parent on the rows of both."""


class FrontPrompt(TriedPrompt):
    """A prompt on the Pareto front: no other is as good in reward, in length and in every objective."""

    candidate: Candidate
    objectives: dict[str, float | None]
    objective_rows: dict[str, int]
    """The rows that each of those means covers."""


class ModelCost(TypedDict):
    """The calls to one model, and what they cost."""

    model: str
    calls: int
    input_tokens: int
    output_tokens: int
    dollars: float | None
    """None if the price is unknown."""
    estimated: NotRequired[bool]
    """True if some calls gave no token counts, so that theirs were estimated."""
    answered_by: NotRequired[list[str]]
    """The other models that answered in this one's place, and were priced."""


class Cost(TypedDict):
    dollars: float | None
    task: list[ModelCost]
    proposer: list[ModelCost]
    estimated: NotRequired[bool]


class SessionUsage(TypedDict):
    """What a session has spent, and its limits."""

    rollouts: int
    max_rollouts: int | None
    failed_rollouts: int
    policy_tokens: int
    proposer_calls: int
    proposer_tokens: int
    cost: Cost
    max_cost: float | None


class Results(TypedDict):
    """What a session has found so far."""

    session_id: str
    status: State
    best_prompt: Prompt | None
    history: list[HistoryStep]
    seed_prompt: NotRequired[Prompt]
    train: NotRequired[list[RowRewards]]
    prompts: NotRequired[list[TriedPrompt]]
    pareto_front: NotRequired[list[FrontPrompt]]
    """Apart from the seed prompt and the best one."""
    requirements: NotRequired[list[RequirementResult]]
    heldout: NotRequired[Comparison]
    revisions: NotRequired[list[str]]
    """Those of the deployment that its rollouts ran on."""
    usage: NotRequired[SessionUsage]
    notes: NotRequired[list[str]]
