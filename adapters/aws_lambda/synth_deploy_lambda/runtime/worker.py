"""The worker function's entry point, and how it fetches a revision's task.

The task's code is no part of the function, so an edit needs no stack update.
"""

import json
import os
import shutil
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from synth_deploy.runtime.deployment import TaskSpec
from synth_deploy.runtime.migrations import upgrade
from synth_deploy.runtime.worker.workspace import TaskSource, unzip
from synth_deploy_lambda.runtime import config
from synth_deploy_lambda.runtime.clients import Clients
from synth_deploy_lambda.runtime.invocations import WorkerHandler, scratch_folder
from synth_deploy_lambda.runtime.secrets import read_plain, read_secrets

# Credentials last an hour, an invocation up to half of that, and SDKs renew with 15 minutes left.
_RENEW_SECONDS = 10 * 60


class TaskRole:
    """AWS credentials for the task, from a role that has the user's policies and none of the worker's."""

    def __init__(self, client: Clients, arn: str, folder: Path) -> None:
        self._client = client
        self._arn = arn
        self._credentials = folder / "aws-credentials.json"
        self._config = folder / "aws-config"
        self._renewed_at = 0.0

    def environment(self) -> dict[str, str]:
        """Get credentials, and return the variables through which the task's AWS SDK finds them."""
        # Unlike variables, a credential process is read again by a task that outlives its credentials.
        self._config.write_text(f'[default]\ncredential_process = cat "{self._credentials}"\n')
        self._renew()
        return {"AWS_CONFIG_FILE": str(self._config)}

    def refresh(self) -> None:
        """Renew the credentials if the task has been given some and they are getting old."""
        if self._renewed_at and time.time() - self._renewed_at > _RENEW_SECONDS:
            self._renew()

    def _renew(self) -> None:
        """Assume the role, and replace the credentials' file in one step."""
        granted = self._client("sts").assume_role(RoleArn=self._arn, RoleSessionName="task")["Credentials"]
        fresh = self._credentials.with_suffix(".new")
        fresh.write_text(
            json.dumps(granted | {"Version": 1, "Expiration": granted["Expiration"].isoformat()})
        )
        fresh.replace(self._credentials)
        self._renewed_at = time.time()


_DOWNLOADS = 6
# An emulator that cannot mount a layer at /opt names its folder.
_LAYER = Path(os.environ.get("_LAMBDA_LAYERS_DIRS", "/opt"), config.PACKAGES)


class RevisionLoader:
    """Downloads revisions into this instance's /tmp. Their packages are unpacked only once."""

    def __init__(self, client: Clients, role: TaskRole | None) -> None:
        self._client, self._role = client, role
        self._bucket = config.required(config.CODE_BUCKET)
        self._unpacked: set[str] = set()
        self._lock = threading.Lock()
        client("s3")  # Lambda gives start-up more CPU than it gives a request.

    def open(self, revision_id: str) -> TaskSource:
        """Fetch a revision's files, packages and secrets, and say how to start its task."""
        folder = Path(tempfile.mkdtemp(prefix="code-", dir=scratch_folder()))
        try:
            with self._lock:
                return self._fetch(revision_id, folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def _fetch(self, revision_id: str, folder: Path) -> TaskSource:
        """Unpack the revision's zip into the folder, and then all that its manifest names."""
        self._unpack(config.revision_key(revision_id), folder)
        manifest = upgrade("manifest", json.loads((folder / config.MANIFEST).read_bytes()))
        # Every revision of one function has the same packages.
        shards = [key for key in manifest["packages"] if key not in self._unpacked and not _LAYER.is_dir()]
        with ThreadPoolExecutor(_DOWNLOADS) as pool:
            secrets = pool.submit(self._read_secrets, manifest["secrets_id"], manifest["secret_names"])
            downloads = [pool.submit(self._unpack, key, folder) for key in manifest["data"]]
            downloads += [pool.submit(self._unpack, key, scratch_folder()) for key in shards]
            for download in downloads:
                download.result()
        self._unpacked.update(shards)
        (folder / config.FILES).mkdir(exist_ok=True)
        (scratch_folder() / config.PACKAGES).mkdir(exist_ok=True)
        return TaskSource(
            spec=TaskSpec(**manifest["task"]),
            files=folder / config.FILES,
            packages=_LAYER if _LAYER.is_dir() else scratch_folder() / config.PACKAGES,
            env=(self._role.environment() if self._role else {}) | config.with_region(manifest["env"]),
            secrets=secrets.result(),
            disposable=True,
        )

    def _read_secrets(self, secrets_id: str, names: list[str]) -> dict[str, str]:
        """The values of a revision's secrets. Fails if Parameter Store lacks them."""
        if not names:
            return {}
        ssm, path = self._client("ssm"), config.required(config.SECRETS)
        if not secrets_id:  # A build for plain CloudFormation
            return read_plain(ssm, path, names)
        if not (secrets := read_secrets(ssm, path, secrets_id)):
            raise LookupError(f"Parameter Store has nothing under {path}/{secrets_id}.")
        return secrets

    def _unpack(self, key: str, folder: Path) -> None:
        """Download a zip from the code bucket, and unpack it into the folder."""
        with tempfile.TemporaryFile(dir=scratch_folder()) as download:
            body = self._client("s3").get_object(Bucket=self._bucket, Key=key)["Body"]
            shutil.copyfileobj(body, download, 2**20)
            unzip(download, folder)


_client = Clients()
_role = TaskRole(_client, arn, scratch_folder()) if (arn := os.environ.get(config.TASK_ROLE)) else None
_worker = WorkerHandler(_client, RevisionLoader(_client, _role).open)


def handler(event: dict[str, Any], context: Any) -> dict[str, Any]:
    if _role:
        _role.refresh()
    return _worker(event, context)
