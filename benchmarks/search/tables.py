"""The figures as Markdown."""

from benchmarks.search.runs import BUDGET, NULL_RUNS, PEERS_BUDGET, Figures

_TIMES_SOONER = 5


def written(figures: dict[str, Figures]) -> dict[str, str]:
    null = figures["null"]["nothing helps"]["defaults"]
    return {
        "gepa": _table(figures["our_gepa"], figures["gepa"], defaults="defaults"),
        "same budget": _on_the_same_budget(figures["our_gepa"], figures["gepa"]),
        "mipro": _table(figures["our_mipro"], figures["miprov2"], defaults="light"),
        "null": f'Where nothing helps, {null["gains"]} of {NULL_RUNS} sessions said "A real gain". '
        f"They had no settings, and stopped after {null['rollouts']:.0f} rollouts on average.",
    }


def _table(ours: Figures, peer: Figures, defaults: str) -> str:
    heads = ["Task", "Ours", "Peer, defaults", "Peer, best", "Its tuning", "Rollouts", "Proposer calls"]
    rows = []
    for task, settings in peer.items():
        mine = ours[task][str(BUDGET)]
        best = settings[tuning := _best_tuning(settings)]
        scores = map(_score, (mine, settings[defaults], best))
        spent = (f"{mine[name]:,.0f} / {best[name]:,.0f}" for name in ("rollouts", "proposals"))
        sooner = best["seconds"] / mine["seconds"]
        result = _standing(mine, best) + ", **time missed**" * (sooner < _TIMES_SOONER)
        rows.append([task, *scores, tuning, *spent, f"{sooner:.1f}x", result])
    return _markdown([*heads, "Sooner", "Result"], rows)


def _on_the_same_budget(ours: Figures, peer: Figures) -> str:
    rows = []
    for task, settings in peer.items():
        mine, best = ours[task][str(PEERS_BUDGET)], settings[_best_tuning(settings)]
        spent = (f"{mine[name]:,.0f} / {best[name]:,.0f}" for name in ("rollouts", "proposals"))
        rows.append([task, _score(mine), _score(best), *spent, _standing(mine, best)])
    return _markdown(["Task", "Ours", "Peer, best", "Rollouts", "Proposer calls", "Result"], rows)


def _best_tuning(settings: dict[str, dict[str, float]]) -> str:
    """Of equally good ones, the quickest."""
    return max(settings, key=lambda name: (settings[name]["score"], -settings[name]["seconds"]))


def _score(figures: dict[str, float]) -> str:
    return f"{figures['score']:.3f} ± {figures['error']:.3f}"


def _markdown(heads: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows))


def _standing(mine: dict[str, float], best: dict[str, float]) -> str:
    """Level means within two standard errors of the difference."""
    lead, margin = mine["score"] - best["score"], 2 * (mine["error"] ** 2 + best["error"] ** 2) ** 0.5
    return "ahead" if lead > margin else "level" if lead >= -margin else "**behind**"
