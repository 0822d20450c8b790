"""What a session is asked to do: the `policy_optimization` object of the sessions API."""

import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic import model_validator as validates_model

from synth_deploy.common.errors import UsageError
from synth_deploy.contract.json_values import Json
from synth_deploy.contract.limits import RefusalError
from synth_deploy.contract.rollouts import OWN_PROVIDER, model_endpoints
from synth_deploy.runtime.gateway.submissions import check_policy
from synth_deploy.search.costs.prices import PriceList

if TYPE_CHECKING:
    from synth_deploy.project.settings import Settings

MAX_SEEDS = 10_000


def _http_url(url: str) -> str:
    """Check that a URL is plain HTTP or HTTPS, and drop its last slash."""
    parts = urlsplit(url := url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it must be an http:// or https:// URL")
    if parts.query or parts.fragment or parts.password or not url.isprintable():
        raise ValueError("it must have no query, fragment, password or control character")
    return url.rstrip("/")


def seeds_in(written: Any) -> Any:
    """Read the row seeds in a text such as `0,2,5-7`."""
    if not isinstance(written, str):
        return written
    found: list[int] = []
    for part in written.split(","):
        span = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", part)
        if not span or not (numbers := range(int(span[1]), int(span[2] or span[1]) + 1)):
            raise ValueError("write seeds like 0-9 or 0,2,5-7")
        if len(found) + len(numbers) > MAX_SEEDS:
            raise ValueError(f"there can be at most {MAX_SEEDS} seeds")
        found += numbers
    return found


def prices_in(written: Any) -> Any:
    """Read the prices in a list of texts such as `my-model=0.15,0.6`."""
    if not isinstance(written, list):
        return written
    found = [re.fullmatch(r"(.+)=\s*\$?([0-9.]+)\s*,\s*\$?([0-9.]+)\s*", str(each)) for each in written]
    if None in found:
        raise ValueError(
            "write a price like my-model=0.15,0.6: dollars for a million input and output tokens"
        )
    return {each[1].strip(): (each[2], each[3]) for each in found if each}


class Requirement(NamedTuple):
    """A limit on an objective's mean by row, such as `brevity>=0.7`."""

    name: str
    is_ceiling: bool
    limit: float

    @classmethod
    def parse(cls, written: str) -> Self:
        """Read a requirement from its text, or raise ValueError."""
        parts = re.fullmatch(
            r"\s*([^<>=]*[^<>=\s])\s*(<=|>=)\s*\$?(-?(\d+\.?\d*|\.\d+)(e-?\d{1,2})?)\s*", written
        )
        if not parts:
            raise ValueError("write a requirement like 'brevity>=0.7' or 'dollars<=0.002', in quotes")
        return cls(parts[1], parts[2] == "<=", float(parts[3]))

    def shortfall(self, value: float | None) -> float:
        """Return how far a mean misses the limit, as a share of the limit. An unknown mean misses it."""
        if value is None:
            return math.inf
        beyond = value - self.limit if self.is_ceiling else self.limit - value
        return 0 if beyond <= 0 or math.isclose(value, self.limit) else beyond / (abs(self.limit) or 1)

    def __str__(self) -> str:
        return f"{self.name}{'<=' if self.is_ceiling else '>='}{self.limit:.12g}"


Seeds = Annotated[
    list[Annotated[int, Field(ge=0)]], Field(min_length=1, max_length=MAX_SEEDS), BeforeValidator(seeds_in)
]
Dollars = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Prices = Annotated[dict[str, tuple[Dollars, Dollars]], BeforeValidator(prices_in)]
Url = Annotated[str, AfterValidator(_http_url)]
Text = Annotated[str, Field(pattern=r"\S", max_length=20_000)]
Required = Annotated[Text, AfterValidator(lambda written: str(Requirement.parse(written)))]
Size = Annotated[int, Field(ge=1, le=1_000)]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class Model(_Part):
    """A language model. Any other field of a policy goes to the task as it is."""

    model_config = ConfigDict(extra="allow")

    model: str = Field(min_length=1)
    provider: str = "openai"
    base_url: Url | None = None

    @property
    def is_tasks_own(self) -> bool:
        """Whether this stands for whatever a DSPy or gepa script has chosen."""
        return self.provider == OWN_PROVIDER

    @validates_model(mode="before")
    @classmethod
    def _without_credentials(cls, fields: Any) -> Any:
        """Refuse a model whose fields hold a key, or name more than one endpoint."""
        try:
            check_policy(fields, None)
        except RefusalError:
            raise ValueError("it must not carry a raw credential; keys come from the environment") from None
        if len(model_endpoints(fields)) > 1:
            raise ValueError("it names several model endpoints, and a session's key allows only one")
        return fields


class RowChoice(_Part):
    seeds: Seeds | None = None
    train_split: str | None = None
    heldout_seeds: Seeds | None = None
    heldout_split: str | None = None


class SearchOptions(_Part):
    """The settings of `gepa` or `mipro` in a request."""

    generations: Size | None = None
    population_size: Size | None = None
    num_candidates: Size | None = None
    evaluation: RowChoice = Field(default_factory=RowChoice)

    @validates_model(mode="before")
    @classmethod
    def _from_sdk_form(cls, fields: Any) -> Any:
        """Accept the SDK's spelling of the sizes, `population: {num_generations, size}`."""
        if not (isinstance(fields, dict) and isinstance(fields.get("population"), dict)):
            return fields
        names = {"num_generations": "generations", "size": "population_size"}
        rest = {name: value for name, value in fields.items() if name != "population"}
        return rest | {names.get(name, name): value for name, value in fields["population"].items()}


class SessionRequest(_Part):
    """All that a user asks of one session."""

    algorithm: Literal["gepa", "mipro"] = "gepa"
    container_url: Url
    policy: Model
    gepa: SearchOptions | None = None
    mipro: SearchOptions | None = None

    # Only our own optimizer knows these.
    proposer: Model | None = None
    goal: Text | None = None
    protect: list[Text] | None = Field(None, max_length=100)
    require: list[Required] | None = Field(None, max_length=100)
    max_rollouts: int | None = Field(None, ge=1)
    max_cost: Dollars | None = Field(None, gt=0)
    prices: Prices | None = None
    concurrency: Size | None = None
    start_prompt: dict[str, str] | None = None
    earlier_session: str | None = None
    runner: Literal["platform", "here"] | None = None

    @validates_model(mode="after")
    def _one_algorithm(self) -> Self:
        """Refuse settings that belong to the other algorithm."""
        other = "mipro" if self.algorithm == "gepa" else "gepa"
        if getattr(self, other):
            raise ValueError(f"it has settings for {other}, but its algorithm is {self.algorithm}")
        if self.gepa and self.gepa.num_candidates:
            raise ValueError("the number of candidates is a setting of mipro; gepa has a population")
        return self

    @property
    def proposes_in_task(self) -> bool:
        return (self.proposer or self.policy).is_tasks_own

    @property
    def search(self) -> SearchOptions:
        return self.gepa or self.mipro or SearchOptions()

    @property
    def price_list(self) -> PriceList:
        return PriceList(self.prices, [model.provider for model in (self.policy, self.proposer) if model])

    @classmethod
    def parse(cls, fields: object) -> Self:
        """Validate a request's fields, or raise a `UsageError` that names the first bad one."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
        # The value is not repeated: it may be a key.
        where = ".".join(map(str, problem["loc"])) or "request"
        raise UsageError(
            f"The session's {where} cannot be used: {problem['msg'].removeprefix('Value error, ')}."
        )

    @classmethod
    def from_settings(cls, settings: "Settings", url: str, fields: Mapping[str, Any]) -> Self:
        """Make a request from settings. `fields`, in the API's own terms, win over them."""
        search = {
            "generations": settings.generations,
            "population_size": settings.population,
            "num_candidates": settings.candidates if settings.algorithm == "mipro" else None,
            "evaluation": settings.model_dump(include=set(RowChoice.model_fields)),
        }
        provider, slash, model = (settings.proposer_model or settings.model).partition("/")
        proposer = {"provider": provider, "model": model} if slash else {"model": provider}
        own_proposer = settings.proposer_model or settings.proposer_options
        known = {
            "algorithm": settings.algorithm,
            "container_url": url,
            "policy": settings.policy_options | settings.policy,
            "proposer": settings.proposer_options | proposer if own_proposer else None,
            "goal": settings.goal or None,
            "protect": settings.protect or None,
            "require": settings.require or None,
            "max_cost": settings.max_cost,
            "prices": settings.prices or None,
            "start_prompt": settings.start_prompt,
            "max_rollouts": settings.max_rollouts,
            "runner": settings.runner,
        }
        base = cls.parse(known | {settings.algorithm: search}).fields()
        return cls.parse(_merged(base, cls.parse(known | dict(fields)).fields(), settings.algorithm))

    def fields(self) -> Json:
        return self.model_dump(mode="json", exclude_none=True)

    def hosted_fields(self, container_url: str) -> Json:
        """Return the request as the hosted service takes it, without our own fields."""
        search = self.search.model_dump(exclude_none=True, exclude={"evaluation"})
        if seeds := self.search.evaluation.seeds:
            search["evaluation"] = {"seeds": seeds}
        return {
            "algorithm": self.algorithm,
            "container_url": container_url,
            "policy": self.fields()["policy"],
            self.algorithm: search,
        }


def _merged(base: Json, over: Json, algorithm: str) -> Json:
    """Lay one request's fields over another's, merging the algorithm's settings key by key."""
    search, given = base[algorithm], over.get(algorithm, {})
    evaluation = search["evaluation"] | given.get("evaluation", {})
    return over | {algorithm: search | given | {"evaluation": evaluation}}
