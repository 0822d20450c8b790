"""Which optimizer runs on which task. Each part gives its figures by task, and then by setting."""

from collections.abc import Callable
from functools import partial
from statistics import fmean, stdev
from typing import Any

from benchmarks.search import gepa_peer, ours
from benchmarks.search.banking import Banking
from benchmarks.search.problem import Measured
from benchmarks.search.simulated import VARIANTS, Simulated

SEEDS, NULL_RUNS = 20, 200
BUDGET, PEERS_BUDGET = 600, 1800
_TASKS = {name: partial(Simulated, variant) for name, variant in VARIANTS.items()} | {"banking": Banking}
_GEPA_TASKS = [name for name in _TASKS if name != "demonstrations"]
_MIPRO_TASKS = ["demonstrations", "noisy", "3 modules", "20 rows"]

Figures = dict[str, dict[str, dict[str, float]]]


def gepa() -> Figures:
    settings = {
        str(each): partial(gepa_peer.run, budget=PEERS_BUDGET, tuning=each) for each in gepa_peer.TUNINGS
    }
    return _measured(
        _GEPA_TASKS,
        settings | {"defaults": partial(gepa_peer.run, budget=PEERS_BUDGET, tuning=gepa_peer.DEFAULTS)},
    )


def miprov2() -> Figures:
    from benchmarks.search import mipro_peer

    return _measured(
        _MIPRO_TASKS, {each: partial(mipro_peer.run, tuning=each) for each in mipro_peer.TUNINGS}
    )


def our_gepa() -> Figures:
    return _measured(
        _GEPA_TASKS, {str(each): partial(ours.run, budget=each) for each in (BUDGET, PEERS_BUDGET)}
    )


def our_mipro() -> Figures:
    return _measured(_MIPRO_TASKS, {str(BUDGET): partial(ours.run, budget=BUDGET, algorithm="mipro")})


def null() -> Figures:
    return _measured(["nothing helps"], {"defaults": partial(ours.run, budget=None)}, NULL_RUNS)


def _measured(
    tasks: list[str], settings: dict[str, Callable[[Any, int], Measured]], seeds: int = SEEDS
) -> Figures:
    return {
        task: {
            name: _means([run(_TASKS[task](seed), seed) for seed in range(seeds)])
            for name, run in settings.items()
        }
        for task in tasks
    }


def _means(runs: list[Measured]) -> dict[str, float]:
    means = {
        name: fmean(getattr(each, name) for each in runs)
        for name in ("score", "rollouts", "proposals", "seconds")
    }
    means["error"] = stdev(each.score for each in runs) / len(runs) ** 0.5
    means["gains"] = sum(each.verdict == "gain" for each in runs)
    return {name: round(value, 4) for name, value in means.items()}
