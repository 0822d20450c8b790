"""What a task finds in its container, and what Modal is asked for."""

import pytest

from tests.modal_platform.probe import secret, write_probe
from tests.support.harness import eventually, write_files

pytestmark = [pytest.mark.on("modal"), pytest.mark.loopback]

IMAGE = "registry.example/tools:1"
SECRETS = {
    "MODAL_TOKEN_SECRET": "the-tasks-own-modal-secret",
    "SYNTH_DEPLOY_NAME": "not-the-deployments-name",
    "LARGE": "é0123456789" * 5000,
}
KEYS = "".join(f"{name}={value}\n" for name, value in SECRETS.items())
HELPER = {
    "helper/pyproject.toml": """
        [project]
        name = "helper"
        version = "1"
        scripts = {greet = "helper:main"}
        [build-system]
        requires = ["hatchling"]
        build-backend = "hatchling.build"
    """,
    "helper/helper.py": "def main():\n    import starlette\n    print('hello from', starlette.__name__)\n",
}


@pytest.fixture(scope="module")
def deployed(account, tmp_path_factory):
    account.stand_in.options.registry[IMAGE] = {"TOOL_HOME": "/srv/tool", "OVERRIDDEN": "image"}
    files = HELPER | {".env": "LEFT=behind-on-the-laptop", "run.sh": "#!/bin/sh\necho ran\n"}
    sources = '[tool.uv.sources]\nhelper = {path = "helper"}'
    task = write_probe(tmp_path_factory.mktemp("probe"), files, ["helper", "pygments"], sources)
    task.with_name("run.sh").chmod(0o700)
    flags = ["--python", "3.11", "--image", IMAGE, "--apt", "ffmpeg", "--env", "OVERRIDDEN=flag"]
    flags += ["--cpu", 2, "--memory", 4096, "--gpu", "L4", "--concurrency", 6, "--slots", 3]
    flags += ["--env-file", write_files(task.parent, {"keys.env": KEYS}) / "keys.env"]
    return account.deploy(task, *flags)


@pytest.fixture(scope="module")
def seen(deployed):
    result = deployed.rollout(
        look=["helper", "starlette", "modal", "aiohttp", "synth_deploy_modal", "pytest"]
    )
    assert result["status"] == "completed", result["status_detail"]
    return result["seen"]


def test_the_task_has_its_own_python_and_packages_and_no_others(seen):
    assert (seen["python"], seen["importable"]) == ("3.11", ["helper", "starlette"])


def test_console_scripts_and_executable_files_run(deployed):
    assert deployed.rollout(run=["greet"])["seen"]["output"] == "hello from starlette\n"
    assert "Pygments version" in deployed.rollout(run=["pygmentize", "-V"])["seen"]["output"]
    assert deployed.rollout(run=["./run.sh"])["seen"]["output"] == "ran\n"


def test_the_packages_come_compiled(deployed):
    code = "import importlib.util as u, os; print(os.path.exists(u.find_spec('pygments.lexers.zig').cached))"
    assert deployed.rollout(run=["python", "-c", code])["seen"]["output"] == "True\n"


def test_the_images_variables_reach_the_task_and_modals_do_not(seen):
    env = seen["env"]
    assert (env["TOOL_HOME"], env["OVERRIDDEN"]) == ("/srv/tool", "flag")
    assert [name for name in env if name.startswith("MODAL_")] == ["MODAL_TOKEN_SECRET"]  # The task's own
    assert not env.keys() & {"PYTHONPATH", "SYNTH_DEPLOY_PACKAGES", "SYNTH_DEPLOY_SECRETS_0"}


def test_secrets_of_any_name_and_size_arrive_whole(seen):
    assert {name: secret({"seen": seen}, name) for name in SECRETS} == SECRETS


def test_only_the_packagers_files_are_uploaded(account, seen):
    assert "task.py" in seen["files"] and ".env" not in seen["files"]
    assert b"behind-on-the-laptop" not in account.stand_in.stored()


def test_modal_is_asked_for_the_size_that_the_flags_give(account, deployed):
    pools = [pool["definition"] for pool in account.stand_in.pools(f"synth-deploy-{deployed.name}.")]
    sizes = {(p.resources.milli_cpu, p.resources.memory_mb, p.resources.gpu_config.gpu_type) for p in pools}
    assert sizes == {(2000, 4096, "L4")}
    assert (3, 2) in [(p.max_concurrent_inputs, p.autoscaler_settings.max_containers) for p in pools]
    assert b"apt-get install -y ffmpeg" in account.stand_in.stored()


def test_only_the_gateway_pays_not_to_be_preempted(account, deployed):
    pools = [pool["definition"] for pool in account.stand_in.pools(f"synth-deploy-{deployed.name}")]
    assert [p.function_name for p in pools if p.scheduler_placement.nonpreemptible] == ["gateway"]


def test_warm_containers_import_the_task_and_follow_the_current_revision(site, tmp_path):
    def kept_warm():
        pools = site.stand_in.pools("synth-deploy-warmed")
        floors = [
            (p["definition"].function_name, p["definition"].autoscaler_settings.min_containers) for p in pools
        ]
        return sorted(floor for floor in floors if floor[1])

    def imports():
        return site.run("logs", "warmed", "--on", "modal").stdout.count("the probe is imported")

    task = write_probe(tmp_path)
    site.deploy(task, "--name", "warmed", "--warm", 2, "--slots", 4, "--no-check")
    assert kept_warm() == [("gateway", 1), ("rollouts", 2)]
    eventually(lambda: imports() == 3)  # The third answered the check.
    site.deploy(task, "--name", "warmed", "--warm", 1, "--slots", 2, "--no-check")
    assert kept_warm() == [("gateway", 1), ("rollouts", 1)]
    site.deploy(task, "--name", "warmed", "--unset", "warm", "--no-check")
    assert kept_warm() == []


@pytest.mark.parametrize("builder", ["2025.06", "2026.10"])
def test_a_base_image_may_have_a_python_of_its_own(site, tmp_path, builder):
    site.stand_in.options.registry["registry.example/ours:1"] = {"PYTHON_VERSION": "3.12.4", "BUILT": "by us"}
    env = {"MODAL_IMAGE_BUILDER_VERSION": builder}
    deployed = site.deploy(write_probe(tmp_path), "--image", "registry.example/ours:1", env=env)
    assert deployed.rollout(look=["os"])["seen"]["env"]["BUILT"] == "by us"
