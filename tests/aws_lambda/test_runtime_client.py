"""The zips as AWS runs them: under its own runtime client, read-only, and not as root."""

import base64
import json
import os
import queue
import shutil
import subprocess
import tempfile
import threading
import time
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.aws_lambda.support import ON_THE_STAND_IN, TASK, bucket_of, code_objects
from tests.packaging.samples import wheel
from tests.stand_ins.aws import can_mount, tool_python
from tests.support.harness import fresh_name, write_files
from tests.support.tools import find_python

pytestmark = ON_THE_STAND_IN

NOBODY = 65534
NOT_ROOT = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.getuid() == 0 else {}
WRITES_EVERYWHERE = """
import starlette
if os.environ.get("WRITE"):
    for folder in (Path.cwd(), Path.home() / ".cache", Path(starlette.__file__).parent):
        folder.mkdir(exist_ok=True)
        (folder / "written").write_text("yes")
"""


class RuntimeApi(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        headers = {
            "Lambda-Runtime-Aws-Request-Id": "request",
            "Lambda-Runtime-Deadline-Ms": int((time.time() + 900) * 1000),
            "Lambda-Runtime-Invoked-Function-Arn": "arn",
            "Content-Type": "application/json",
        }
        if event := self.server.events.get():
            self.reply(200, json.dumps(event).encode(), headers)

    def do_POST(self):
        self.server.replies.put((self.path, json.loads(self.rfile.read(int(self.headers["content-length"])))))
        self.reply(202, b"", {})

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def instance(machine, function, aws, launcher=()):
    """Gives a function that invokes it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), RuntimeApi) as api:
        api.events, api.replies = queue.Queue(), queue.Queue()
        threading.Thread(target=api.serve_forever, daemon=True).start()
        env = aws.env | function["Environment"]["Variables"]
        env |= {
            "AWS_LAMBDA_RUNTIME_API": f"127.0.0.1:{api.server_port}",
            "AWS_LAMBDA_LOG_FORMAT": "JSON",
            "AWS_LAMBDA_LOG_LEVEL": "INFO",
            "LAMBDA_TASK_ROOT": machine / "task",
            "_LAMBDA_LAYERS_DIRS": machine / "opt",
            "PYTHONPATH": machine / "runtime",
            "LD_LIBRARY_PATH": machine / "python/lib",
            "TMPDIR": machine / "tmp",
            "PATH": "/usr/bin:/bin",
        }
        command = [*launcher, machine / "python/bin/python3.12", "-m", "awslambdaric", function["Handler"]]
        process = subprocess.Popen(command, cwd=machine / "task", env=env, **NOT_ROOT)

        def invoke(event):
            api.events.put(event)
            path, reply = api.replies.get(timeout=100)
            assert path.endswith("/response"), reply
            return reply

        try:
            yield invoke
        finally:
            process.kill()
            process.wait()
            api.events.put(None)
            api.shutdown()


@pytest.fixture
def machine():
    # Not under tmp_path, and with its own Python, because another user cannot enter ours.
    with tempfile.TemporaryDirectory() as folder:
        root, python = Path(folder), find_python("3.12")
        root.chmod(0o755)
        unused = shutil.ignore_patterns("site-packages", "test", "config-*", "*.opt-?.pyc", "idlelib")
        shutil.copytree(python.parents[1] / "lib/python3.12", root / "python/lib/python3.12", ignore=unused)
        (root / "python/bin").mkdir()
        shutil.copy(python, root / "python/bin/python3.12")
        for library in python.parents[1].glob("lib/lib*.so*"):
            shutil.copy(library, root / "python/lib", follow_symlinks=False)
        shutil.copytree(
            tool_python("3.12", "awslambdaric").parents[1] / "lib/python3.12/site-packages", root / "runtime"
        )
        (root / "tmp").mkdir()
        (root / "tmp").chmod(0o1777)
        yield root


def url_event(deployed, method, path, body=None):
    return {
        "version": "2.0",
        "rawPath": path,
        "rawQueryString": "",
        "headers": {"authorization": f"Bearer {deployed.token}", "content-type": "application/json"},
        "requestContext": {"http": {"method": method, "path": path, "sourceIp": "127.0.0.1"}},
        "body": json.dumps(body) if body else "",
    }


def rollout_on(machine, deployed, request, launcher=()):
    """The result of one rollout, with both functions on `machine` in place of the stand-in's."""
    aws = deployed.site.stand_in
    for key in code_objects(aws, deployed.name):
        if folder := {"code/runtime": "task", "code/packages": "opt"}.get(key.partition("-")[0]):
            aws.client("s3").download_file(bucket_of(aws, deployed.name), key, str(machine / "zip"))
            with zipfile.ZipFile(machine / "zip") as archive:
                archive.extractall(machine / folder)
    subprocess.run(["chmod", "-R", "a+rX,a-w", machine / "task", machine / "opt"], check=True)

    client, sqs = aws.client("lambda"), aws.client("sqs")
    functions = [
        each for each in client.list_functions()["Functions"] if deployed.name in each["FunctionName"]
    ]
    gateway_function, _runner, worker_function = sorted(functions, key=lambda each: each["FunctionName"])
    (mapping,) = client.list_event_source_mappings(FunctionName=worker_function["FunctionName"])[
        "EventSourceMappings"
    ]
    client.update_event_source_mapping(UUID=mapping["UUID"], Enabled=False)
    aws.kill_workers()
    time.sleep(1.5)  # for the poll that the trial's worker may have left open

    with (
        instance(machine, gateway_function, aws) as gateway,
        instance(machine, worker_function, aws, launcher) as worker,
    ):
        request = request | {"rollout_id": "one", "submission_mode": "async"}
        assert gateway(url_event(deployed, "POST", "/rollout", request))["statusCode"] == 202

        gateway(url_event(deployed, "GET", "/k/a-url-key/health"))

        url = sqs.get_queue_url(QueueName=mapping["EventSourceArn"].rpartition(":")[2])["QueueUrl"]
        result = {"status": "running"}
        while result["status"] == "running":  # A worker gives it back in order to copy the packages.
            (message,) = sqs.receive_message(QueueUrl=url, WaitTimeSeconds=10)["Messages"]
            record = {"messageId": "m", "body": message["Body"], "receiptHandle": message["ReceiptHandle"]}
            worker({"Records": [record | {"eventSourceARN": mapping["EventSourceArn"]}]})
            reply = gateway(url_event(deployed, "GET", "/rollouts/one"))
            result = json.loads(base64.b64decode(reply["body"]))
    return result


def test_a_task_that_writes_everywhere_runs_on_a_read_only_bundle(site, machine, tmp_path, capfd):
    write_files(tmp_path, {"task.py": TASK + WRITES_EVERYWHERE})
    deployed = site.deploy(tmp_path / "task.py", "--env", "WRITE=1", "--attempts", 1)
    packaged = "$(python -c 'import starlette; print(*starlette.__path__)')"
    result = rollout_on(machine, deployed, {"run": f"id -u; cat written ~/.cache/written {packaged}/written"})
    assert result["output"].split() == [str(os.getuid() or NOBODY), "yesyesyes"]
    assert not (machine / "opt/packages/starlette/written").exists()
    logs = "".join(capfd.readouterr())
    assert "[one]" in logs and "a-url-key" not in logs


def test_a_task_that_writes_under_its_prefix_gets_one_copy_of_its_packages(site, machine, tmp_path):
    writes = """
import sys
if os.environ.get("WRITE"):
    Path(sys.prefix, "share/judge/cache").write_text("yes")
"""
    judge = wheel(tmp_path, "judge", files={"judge-1.0.data/data/share/judge/template.txt": "as shipped"})
    write_files(tmp_path / "task", {"task.py": TASK + writes, "requirements.txt": f"starlette\n{judge}"})
    deployed = site.deploy(tmp_path / "task/task.py", "--env", "WRITE=1", "--attempts", 1)
    result = rollout_on(machine, deployed, {"run": "cat $VIRTUAL_ENV/share/judge/*"})
    assert result["output"] == "yesas shipped"


def test_a_process_pool_fails_with_its_cause_and_points_to_modal(site, tmp_path):
    if not can_mount():
        pytest.skip("hiding /dev/shm needs user namespaces")
    write_files(
        tmp_path, {"task.py": TASK + "\nimport multiprocessing\nmultiprocessing.Pool(1).terminate()\n"}
    )
    done = site.run("lambda", tmp_path / "task.py", "--name", fresh_name(), "--no-session")
    assert done.returncode == 5
    assert "/dev/shm" in done.stderr and "Deploy to Modal" in done.stderr
