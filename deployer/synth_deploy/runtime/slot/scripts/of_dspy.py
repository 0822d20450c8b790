"""What DSPy needs in a worker: no shared cache, no baseline run again, and no error scored as a zero."""

import functools
import importlib
import json
import logging
import os
import sys
import tempfile
from collections import UserList
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..imports import after_import
from .search import Json

# The provider of a policy that leaves the choice of models to the task
_OWN_PROVIDER = "task"
# Any other option may hold a credential, so it goes to no other host.
_FOR_ANY_ENDPOINT = ("temperature", "max_tokens", "top_p", "n", "stop", "seed", "reasoning_effort")
_NAME_THE_MODEL = ("_dspy_lm_class", "model", "model_type", "engine", "api_version")
# Each slot would import these again, and the trial would take that for the cost of a rollout.
_IMPORTED_AT_THE_FIRST_CALL = (
    "adapters.xml_adapter",
    "clients.costs",
    "clients.execution",
    "clients.engines.lm15_engine",
)
_is_serving = False


def prepare_worker() -> None:
    """Change DSPy, if and when the script imports it."""
    after_import("dspy.clients.cache", _cache_only_in_memory)
    after_import("dspy.evaluate.evaluate", _skip_evaluations_before_the_search)


def start_serving() -> None:
    """Note that the script has reached its search. From here on, `dspy.Evaluate` really runs."""
    global _is_serving
    _is_serving = True


def _cache_only_in_memory(module: Any) -> None:
    """Turn the disk cache off. Slots would share its files, and so have to wait for each other."""
    build = module.Cache.__init__

    def build_without_disk(cache: Any, enable_disk_cache: bool, *arguments: Any, **keywords: Any) -> None:
        build(cache, False, *arguments, **keywords)

    module.Cache.__init__ = build_without_disk


def forget_replies() -> None:
    """Empty the cache before a rollout, so that a repeat is no copy. Within one, it saves a judge's calls."""
    if cache := vars(sys.modules.get("dspy", sys)).get("cache"):
        cache.reset_memory_cache()


def _skip_evaluations_before_the_search(module: Any) -> None:
    """Skip a baseline that each worker would pay for again. It runs only if the script reads its rows."""
    evaluate = module.Evaluate.__call__

    def evaluate_if_needed(evaluator: Any, *arguments: Any, **keywords: Any) -> Any:
        evaluator.display_progress = False
        run = functools.partial(evaluate, evaluator, *arguments, **keywords)
        return run() if _is_serving else module.EvaluationResult(score=0.0, results=_LazyResults(run))

    module.Evaluate.__call__ = evaluate_if_needed


class _LazyResults(UserList[Any]):
    """The rows of an evaluation that runs when they are first read."""

    def __init__(self, run: Callable[[], Any]) -> None:
        self._run = run

    @functools.cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        return list(self._run().results)

    def __getitem__(self, index: Any) -> Any:
        return self.data[index]


def _without_credentials(state: Json) -> Json:
    """Cut a saved predictor's model options down, in place, to numbers and those known to be no secret.

    DSPy leaves out only `api_key`, and saves headers, other providers' keys and a URL's password.
    """
    if "signature" in state and isinstance(state.get("lm"), dict):
        state["lm"] = {
            name: value
            for name, value in state["lm"].items()
            if isinstance(value, float | int | None)
            or (name in (*_NAME_THE_MODEL, *_FOR_ANY_ENDPOINT) and not isinstance(value, dict))
        }
    return state


class Program:
    """Runs a DSPy program on one row at a time, through the adapter that `dspy.GEPA` made for it."""

    def __init__(self, adapter: Any) -> None:
        self._dspy: Any = sys.modules["dspy"]
        self._adapter = adapter
        self._model: Any = None
        self._error: Exception | None = None
        self._is_reply_at_fault = False
        # With more threads, DSPy sends a row that takes long a second time.
        adapter.num_threads, adapter.add_format_failure_as_feedback = 1, True
        adapter.metric_fn = self._noting_errors(adapter.metric_fn, has_reply=lambda: True)
        self._build, adapter.build_program = adapter.build_program, self._build_program
        for name in _IMPORTED_AT_THE_FIRST_CALL:
            with suppress(ImportError):  # Another release of DSPy
                importlib.import_module(f"dspy.{name}")
        with suppress(ImportError, AttributeError):  # Each slot would download DSPy's list of models again.
            importlib.import_module("dspy.clients.model_metadata").source_info()
        for name in ("evaluate.evaluate", "teleprompt.gepa.gepa_utils"):  # They would log every rollout.
            logging.getLogger(f"dspy.{name}").setLevel(logging.ERROR)

    def saved_state(self) -> Any:
        """Return what `program.save` writes, so that the best prompt can be put in its place later."""
        with tempfile.TemporaryDirectory() as folder:
            try:
                self._adapter.student.save(path := os.path.join(folder, "program.json"))
            except RuntimeError:  # It holds what only a pickle can.
                return None
            with open(path, "rb") as file:
                return json.load(file, object_hook=_without_credentials)

    def evaluate(self, example: Any, candidate: dict[str, str], policy: Json) -> tuple[Any, str | None]:
        """Return gepa's batch of one row and, if the script could not use the reply, the reason.

        DSPy gives a row that raised its `failure_score`. That stands only for a reply that cannot be read.
        """
        self._model, self._error = self._model_for(policy), None
        batch = self._adapter.evaluate([example], candidate, capture_traces=True)
        if batch.trajectories:
            return batch, None
        if not self._is_reply_at_fault or self._error is None:
            raise self._error or RuntimeError("DSPy gave no result for the row. Its log says why.")
        return batch, f"The reply could not be used. {type(self._error).__name__}: {self._error}"

    def _build_program(self, candidate: dict[str, str]) -> Any:
        program = self._build(candidate)
        if self._model:
            program.set_lm(self._model)  # Not the default model, which the metric's judge may use too.
        forward = object.__getattribute__(program, "forward")  # DSPy warns of any other way to get it.
        program.forward = self._noting_errors(forward, has_reply=lambda: bool(self._dspy.settings.trace))
        return program

    def _noting_errors(self, function: Any, has_reply: Callable[[], bool]) -> Any:
        """Wrap the program or the metric, to remember an exception that DSPy is about to swallow."""

        def call(*arguments: Any, **keywords: Any) -> Any:
            try:
                return function(*arguments, **keywords)
            except Exception as error:
                # `int`, `json.loads` and pydantic all raise a ValueError for a reply that they cannot read.
                is_ours = type(error).__module__.startswith("dspy.")
                self._error = error
                self._is_reply_at_fault = isinstance(error, ValueError) and not is_ours and has_reply()
                raise

        return call

    def _model_for(self, policy: Json) -> Any:
        """Return the model that a request's policy names, with the script's options. None for its own."""
        provider = policy.get("provider") or "openai"
        if not policy.get("model") or provider == _OWN_PROVIDER:
            return None
        own = self._dspy.settings.lm or self._adapter.student.predictors()[0].lm
        options = {name: value for name, value in getattr(own, "kwargs", {}).items() if value is not None}
        if limit := options.pop("max_completion_tokens", None):
            options["max_tokens"] = limit
        own_provider = (getattr(own, "model", "").rpartition("/")[0] or "openai").partition("/")[0]
        if policy.get("base_url") or provider != own_provider:  # The script's key goes to no other host.
            options = {name: value for name, value in options.items() if name in _FOR_ANY_ENDPOINT}
        options |= {name: policy[name] for name in ("temperature", "max_tokens") if name in policy}
        options |= {"api_base": policy["base_url"]} if policy.get("base_url") else {}
        return self._dspy.LM(f"{provider}/{policy['model']}", **options)
