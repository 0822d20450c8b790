"""Lambda functions as fresh processes on read-only bundles. The stand-in answers only their AWS calls."""

import base64
import json
import os
import subprocess
import threading
import time
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.environments import BOTO3, PYTHON, environment, run, site_packages
from tests.aws_lambda.support import bucket_of, code_objects
from tests.support.tools import find_python

BOOTSTRAP = Path(__file__).with_name("programs") / "bootstrap.py"
# Root would otherwise write bytecode into a read-only folder.
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] * (os.getuid() == 0)


@dataclass
class Function:
    bench: object
    root: Path
    """Has the function's zip in task/, and its layer in opt/."""
    handler: str
    env: dict
    memory_mb: int = 2048
    token: str = field(default="", repr=False)


def unpacked(bench, zips):
    root = bench.folder()
    for place, path in zips.items():
        with zipfile.ZipFile(path) as archive:
            archive.extractall(root / place)
    run("chmod", "-R", "a-w", root)
    bench.callback(run, "chmod", "-R", "u+w", root)
    return root


def url_event(method, path, body=None, token=""):
    """What a Function URL invokes its function with."""
    headers = {"authorization": f"Bearer {token}", "content-type": "application/json", "host": "url"}
    http = {"method": method, "path": path, "sourceIp": "127.0.0.1", "protocol": "HTTP/1.1"}
    event = {"version": "2.0", "rawPath": path, "rawQueryString": "", "headers": headers}
    return event | {"requestContext": {"http": http}, "body": json.dumps(body) if body else ""}


class Instance:
    def __init__(self, function):
        root, self._token = function.root, function.token
        # As on Lambda, the bundle comes first and the runtime's own boto3 last.
        path = [root / "task", site_packages(root / "opt/python"), site_packages(environment(BOTO3))]
        env = function.env | {
            "LAMBDA_TASK_ROOT": root / "task",
            "_LAMBDA_LAYERS_DIRS": root / "opt",
            "IMPORT_PATH": os.pathsep.join(map(str, path)),
            "TMPDIR": function.bench.folder(),
            "PATH": "/usr/bin:/bin",
        }
        command = [*UNPRIVILEGED, find_python(PYTHON), "-SP", BOOTSTRAP, function.handler]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.log, self.durations = [], []
        self.started = time.perf_counter()
        self._process = subprocess.Popen(command, cwd=root / "task", env=env, text=True, **pipes)
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def age(self):
        return time.perf_counter() - self.started

    def invoke(self, event):
        print(json.dumps(event), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            self._reader.join(5)
            raise RuntimeError("The function died:\n" + "".join(text for _, text in self.log))
        reply, seconds = json.loads(line)
        self.durations.append(seconds)
        return reply

    def ask(self, method, path, body=None):
        """The JSON that a request to the Function URL gets."""
        reply = self.invoke(url_event(method, path, body, self._token))
        content = base64.b64decode(reply["body"]) if reply.get("isBase64Encoded") else reply["body"]
        if reply["statusCode"] not in (200, 202):
            raise RuntimeError(f"{method} {path} got {reply['statusCode']}: {content}\n{self.log}")
        return json.loads(content)

    def _read_log(self):
        for line in self._process.stderr:
            self.log.append((self.age(), line))


def peer_function(bench, builder, table, **env):
    env |= bench.site("lambda").stand_in.env | {"TABLE": table}
    return Function(bench, unpacked(bench, builder.zips()), builder.handler, env)


class OurFunctions:
    """A real deployment, whose functions and queue are then driven from here and not by the stand-in."""

    def __init__(self, bench, task):
        site = bench.site("lambda")
        deployed, aws = site.deploy(task), site.stand_in
        client, self._sqs = aws.client("lambda"), aws.client("sqs")
        described = [
            each for each in client.list_functions()["Functions"] if deployed.name in each["FunctionName"]
        ]
        gateway, _runner, worker = sorted(described, key=lambda each: each["FunctionName"])
        (mapping,) = client.list_event_source_mappings(FunctionName=worker["FunctionName"])[
            "EventSourceMappings"
        ]
        client.update_event_source_mapping(UUID=mapping["UUID"], Enabled=False)
        aws.kill_workers()
        aws.kill_gateways()
        time.sleep(1.5)  # for the poll that the trial's worker may have left open

        root = unpacked(bench, _download(aws, deployed.name, bench.folder()))
        self.gateway, self.worker = (
            Function(
                bench,
                root,
                each["Handler"],
                aws.env | each["Environment"]["Variables"],
                each["MemorySize"],
                deployed.token,
            )
            for each in (gateway, worker)
        )
        self.table = self.gateway.env["SYNTH_DEPLOY_TABLE"]
        self.most_workers = mapping["ScalingConfig"]["MaximumConcurrency"]
        self._arn = mapping["EventSourceArn"]
        self._queue = self._sqs.get_queue_url(QueueName=self._arn.rpartition(":")[2])["QueueUrl"]

    def next_event(self):
        """What SQS would invoke a worker with. None after a second with no message."""
        for message in self._sqs.receive_message(QueueUrl=self._queue, WaitTimeSeconds=1).get("Messages", []):
            record = {"messageId": "m", "body": message["Body"], "receiptHandle": message["ReceiptHandle"]}
            return {"Records": [record | {"eventSourceARN": self._arn}]}
        return None


def _download(aws, name, folder):
    zips = {}
    for key in code_objects(aws, name):
        if place := {"code/runtime": "task", "code/packages": "opt"}.get(key.partition("-")[0]):
            zips[place] = folder / place
            aws.client("s3").download_file(bucket_of(aws, name), key, str(zips[place]))
    return zips
