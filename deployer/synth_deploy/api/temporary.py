"""Deployments that end with the process that made them, for `serve`, `run`, `eval` and `optimize`."""

import atexit
import os
from collections.abc import Mapping
from typing import Any

from synth_deploy.api.lasting import remove
from synth_deploy.common.reporter import Reporter
from synth_deploy.deploying.pipeline import Pipeline, connect
from synth_deploy.deploying.registry import Registry, hold_temporary, temporary_name
from synth_deploy.platform.base import Platform
from synth_deploy.project.platform_settings import settings_of
from synth_deploy.project.project import TaskReference, load_project


class Temporary:
    """Deploys a task until `remove` or this process's exit, under a name that no lasting one has."""

    def __init__(
        self, task: TaskReference, on: str, overrides: Mapping[str, Any], reporter: Reporter, suffix: str = ""
    ) -> None:
        """The name ends in random digits, or in a `suffix` by which a later command finds it again."""
        overrides = settings_of(on).for_temporary(overrides)
        self.task_name = load_project(task, on, overrides).name
        name = temporary_name(self.task_name, suffix)
        project = load_project(task, on, {**overrides, "name": name})

        self._reporter, self._pid = reporter, os.getpid()
        platform = connect(project, on)
        with Registry(platform, name).lock(reporter) as lock:
            pipeline = Pipeline(platform, lock, reporter, temporary=True)
            self.release = pipeline.package(project, attached=True)
            self.deployment = pipeline.go_live(self.release)
        self._lease, self._removed = hold_temporary(self.deployment.platform, name), False
        atexit.register(self.remove)

    def leave(self) -> None:
        """Leave the deployment idle for a later command, in place of removing it."""
        atexit.unregister(self.remove)
        self._lease.abandon()
        self.deployment.platform.stop_serving(self.deployment.name)

    def remove(self) -> None:
        """Remove the deployment. Calling it again, or from a forked child, does nothing."""
        if self._removed or os.getpid() != self._pid:  # A forked child does not own it.
            return
        self._lease.abandon()
        atexit.unregister(self.remove)
        remove_temporary(self.deployment.platform, self.deployment.name, self._reporter)
        self._removed = True


def remove_temporary(platform: Platform, name: str, reporter: Reporter) -> None:
    """Remove a deployment if any of it exists. If that fails, say how to do it by hand."""
    try:
        if platform.resources(name):
            with reporter.step(f"Removing {name}"):
                remove(platform, name, reporter)
    except BaseException:
        reporter.note(f"{name} is left over. Remove it with: synth-deploy down {name} --on {platform.name}")
        raise
