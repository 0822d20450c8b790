"""The settings of a deploy that concern its session."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Count = Annotated[int, Field(ge=1)]


class SessionSettings(BaseModel):
    model_config = ConfigDict(defer_build=True)  # Most commands need only its subclass.

    session: bool = True
    runner: Literal["platform", "here"] | None = None
    proposer_model: str | None = None
    algorithm: Literal["gepa", "mipro"] = "gepa"
    seeds: str | list[int] | None = None
    train_split: str | None = None
    heldout_seeds: str | list[int] | None = None
    heldout_split: str | None = None
    generations: Count | None = None
    population: Count | None = None
    candidates: Count | None = None
    max_rollouts: Count | None = None
    max_cost: float | None = Field(None, gt=0)
    prices: list[str] = []
    start_from: str | None = None

    # These have no flag.
    start_prompt: dict[str, str] | None = None
    policy_options: dict[str, Any] = {}
    proposer_options: dict[str, Any] = {}
