"""What `status` reports."""

import bisect
import itertools
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from synth_deploy.common.errors import UsageError
from synth_deploy.common.wording import shortened
from synth_deploy.contract.client import TaskClient, TaskError
from synth_deploy.contract.model_calls import USAGE_COUNTS
from synth_deploy.deploying.deployment import BaseDeployment
from synth_deploy.deploying.history import history_for_display
from synth_deploy.operations.rollouts.reader import STATES, RolloutReader
from synth_deploy.platform.base import ServedBy
from synth_deploy.project.settings import Settings
from synth_deploy.runtime.deployment import DeploymentRecord
from synth_deploy.runtime.rollouts.tally import Totals
from synth_deploy.search.costs.prices import PriceList
from synth_deploy.search.request import SessionRequest
from synth_deploy.sessions.defaults import default_settings
from synth_deploy.sessions.logs import Stores
from synth_deploy.sessions.store import SessionStore

_HEALTH_SECONDS = 30


def read_status(deployment: BaseDeployment) -> dict[str, Any]:
    """Return a deployment's health, revisions, settings, sessions, usage and cost."""
    with ThreadPoolExecutor(2) as pool:
        problem = pool.submit(_problem, deployment)
        record = deployment.record()
        asked = pool.submit(_sessions, deployment, record)
        totals = RolloutReader.of(deployment).totals()
    sessions, prices = asked.result()
    current = record.revision(record.current)
    has_unseen_calls = any(each.task.allow_unseen_calls for each in record.revisions)
    limits = ("concurrency", "slots", "timeout", "attempts")
    revisions = sorted(record.revisions, key=lambda each: each.created_at, reverse=True)
    return {
        "name": deployment.name,
        "platform": deployment.platform.name,
        "url": deployment.url,
        "healthy": problem.result() is None,
        "problem": problem.result(),
        "revision": record.current,
        "revisions": [{"id": each.id, "created_at": each.created_at} for each in revisions if each.checked],
        **{name: getattr(current, name, None) for name in limits},
        "settings": deployment.saved_settings.for_display(current) if current else {},
        "history": history_for_display(deployment.description),
        **sessions,
        "keys": [key.id for key in record.keys],
        **_usage(totals),
        "dollars": None if has_unseen_calls else prices.dollars(totals.usages),
        "estimated": any(each.get("estimated_calls") for each in totals.usages),
    }


def _problem(deployment: BaseDeployment) -> str | None:
    """Return why the deployment's URL does not answer, or None if it does."""
    if deployment.platform.served_by(deployment.name) is ServedBy.NOBODY:
        return "stopped: deploy it again to serve it"
    try:
        with TaskClient(deployment.url, deployment.token, patience=2, timeout=_HEALTH_SECONDS) as client:
            client.read("/metadata")  # Unlike /health, it also proves the token and the deployment's record.
    except TaskError as error:
        return f"{error.message} {shortened(error.detail)}".strip()
    return None


def _sessions(deployment: BaseDeployment, record: DeploymentRecord) -> tuple[dict[str, Any], PriceList]:
    """Return the latest session's id with each session's cost, and the prices that a session would use."""
    store = SessionStore(Stores.open(partial(deployment.platform.store, deployment.name)))
    prices = PriceList()
    with suppress(UsageError):  # Without a session, nothing has checked these settings.
        settings = Settings.parse(default_settings(record, deployment.description, store))
        prices = SessionRequest.from_settings(settings, record.url, {}).price_list
    costs = [
        {"session_id": each.public_id, "dollars": each.dollars, "estimated": each.is_cost_estimated}
        for each in store.sessions()
    ]
    latest = store.index.read().get("latest") or (record.session or {}).get("session_id")
    return {"session_id": latest, "sessions": costs}, prices


def _usage(totals: Totals) -> dict[str, Any]:
    """Return the counts of rollouts by state, their latency, their compute time and their model usage."""
    models: dict[str, Counter[str]] = defaultdict(Counter)
    for usage in map(dict[str, Any], totals.usages):
        models[usage["model"]].update({name: usage[name] for name in (*USAGE_COUNTS, "throttled_seconds")})
    return {
        "rollouts": dict.fromkeys(STATES, 0) | totals.states,
        "latency": _percentiles(totals),
        "compute_seconds": round(totals.seconds, 3),
        "models": [
            {"model": model} | {name: round(sums[name], 3) for name in sums}
            for model, sums in sorted(models.items())
        ],
    }


def _percentiles(totals: Totals) -> dict[str, float] | None:
    """Return the median, 95th percentile and longest latency, or None if no rollout has completed."""
    if not (ordered := sorted(totals.latencies, key=float)):
        return None
    so_far = list(itertools.accumulate(totals.latencies[each] for each in ordered))
    found = {
        name: min(float(ordered[bisect.bisect_left(so_far, share * so_far[-1])]), totals.longest)
        for name, share in {"p50": 0.5, "p95": 0.95}.items()
    }
    return {name: round(seconds, 3) for name, seconds in (found | {"max": totals.longest}).items()}
