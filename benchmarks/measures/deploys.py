"""From a deploy's command to the first rollout's result on that code: a first deploy, then an edit."""

from benchmarks import figures, tasks
from benchmarks.bench import in_turn, timed
from benchmarks.deployers import Chalice, Command, ModalApp, PythonApi
from benchmarks.measures.floors import BOTOCORE, COMPILING, LIBRARIES, MODAL_SDK, ROUND_TRIP, TASK, parts_of
from benchmarks.targets import Better, Target

PEERS = {"lambda": Chalice, "modal": ModalApp}
ROLLOUT = "a warm rollout"
# The check's two imports of the task overlap. The trial and the first result are a rollout each.
_CHECKED = {LIBRARIES: 1, TASK: 1, ROLLOUT: 2}
# Round trips that follow one another: taking the turn and reading the record, provisioning, writing the
# record, the inspection, and the switch with its wait for gateways.
# After a first deploy, the functions load the SDK too.
_FLOORS = {
    ("edit", "lambda"): {BOTOCORE: 1, ROUND_TRIP: 3 + 3 + 1 + 4 + 7},
    ("edit", "modal"): {MODAL_SDK: 1, ROUND_TRIP: 6 + 4 + 4 + 9 + 9},
    ("first deploy", "lambda"): {BOTOCORE: 3, COMPILING: 1, ROUND_TRIP: 3 + 10 + 3 + 4 + 7},
    ("first deploy", "modal"): {MODAL_SDK: 2, COMPILING: 1, ROUND_TRIP: 4 + 19 + 5 + 11 + 9},
}
TARGETS = tuple(
    Target(
        f"{start.capitalize()} to first result, {platform.title()}",
        f"{start} on {platform}",
        "s",
        (figures.CHALICE, figures.MODAL),
        Better(2),
        _CHECKED | floor,
    )
    for (start, platform), floor in _FLOORS.items()
)


def measure(bench):
    for platform, peer in PEERS.items():
        for size in bench.sizes:
            for kind in in_turn((Command, peer), max(1, bench.repeats // 3)):
                _deploy_twice(bench, bench.site(platform), kind, size)
        _deploy_twice(bench, bench.site(platform), PythonApi, bench.sizes[0])


def _deploy_twice(bench, site, kind, size):
    deployer, cloud = kind(bench, site, size), site.stand_in
    if site.platform == "modal":
        cloud.options.layers, cloud.options.overlap = bench.folder(), 0
    with bench.distant(site):
        seconds = timed(deployer.deploy_and_ask, "first")
        bench.figures.add(f"first deploy on {site.platform}", size, kind.name, seconds)
        seconds = timed(deployer.deploy_and_ask, tasks.edit(deployer.task))
        bench.figures.add(f"edit on {site.platform}", size, kind.name, seconds)
        if kind is Command:
            seconds = min(timed(deployer.rollout) for _ in range(2))
            for start in ("first deploy", "edit"):
                bench.figures.add(parts_of(f"{start} on {site.platform}"), size, ROLLOUT, seconds)
    cloud.kill_workers()
    cloud.kill_gateways()
