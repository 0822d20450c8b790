import json
import random
import re
import subprocess
import time
import zipfile

import httpx
import pytest

from tests.aws_lambda.support import ON_THE_STAND_IN, TASK, bucket_of, code_objects, project
from tests.stand_ins.aws import can_mount
from tests.support.harness import COMMAND, eventually, write_files

pytestmark = ON_THE_STAND_IN

ROWS = """
app.add_route("/dataset", lambda _: JSONResponse({"splits": {"train": 1, "test": 1}}))
app.add_route("/dataset/rows", lambda _: JSONResponse({"rows": [{"seed": 0}]}), ["POST"])
"""
ASK_AWS = """
import json, botocore.session
session = botocore.session.get_session()
def allowed(call):
    try:
        return call() is not None
    except Exception as error:
        return type(error).__name__
print(json.dumps([
    allowed(session.create_client("s3").list_buckets),
    allowed(lambda: session.create_client("dynamodb").get_item(TableName=TABLE, Key={"id": {"S": "x"}})),
]))
"""


@pytest.fixture(scope="module")
def deployed(account, tmp_path_factory):
    files = {
        "requirements.txt": "starlette\nbotocore\n",
        "ask.py": "import sys; TABLE = sys.argv[1]" + ASK_AWS,
    }
    task = project(tmp_path_factory.mktemp("task"), **files)
    return account.deploy(task, "--policy", "AmazonS3ReadOnlyAccess")


@pytest.mark.parametrize("times", [1, 5])
def test_a_direct_call_carries_the_largest_request_and_a_larger_reply(deployed, times):
    body = random.Random(0).randbytes(4 * 2**20)
    reply = deployed.http.post(
        f"/repeat/x?times={times}", content=body, headers={"content-type": "image/png"}
    )
    assert (reply.status_code, reply.headers["content-type"]) == (200, "image/png")
    assert reply.content == body * times
    assert len(reply.history) == (times > 1)


def test_a_result_that_escaping_would_double_comes_back_whole(deployed):
    assert deployed.rollout(run="head -c 2000000 /dev/zero | tr '\\0' '\"'")["output"] == '"' * 2_000_000


def test_the_link_to_a_large_result_needs_no_token(deployed):
    rollout_id = deployed.rollout(run="head -c 6000000 /dev/zero | tr '\\0' x")["rollout_id"]
    redirect = deployed.http.get(f"/rollouts/{rollout_id}", follow_redirects=False)
    assert redirect.status_code == 303
    assert httpx.get(redirect.headers["location"]).json()["output"] == "x" * 6_000_000


def test_the_links_that_a_runner_follows_reach_no_log(site, tmp_path):
    task = TASK.replace('"version": VERSION', '"version": "x" * 6_000_000') + ROWS
    deployed = site.deploy(write_files(tmp_path, {"task.py": task}) / "task.py", "--no-check")
    done = site.run("eval", deployed.name, "--on", "lambda", "--runner", "platform", "--seeds", 0, "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["results"][0]["reward"] == 1

    logs, group = site.stand_in.client("logs"), f"/aws/lambda/synth-deploy-{deployed.name}_logs"

    def has(words):
        return bool(logs.filter_log_events(logGroupName=group, filterPattern=f'"{words}"')["events"])

    eventually(lambda: has(json.loads(done.stdout)["evaluation_id"]))
    assert not has("X-Amz-Signature")


def test_the_task_sees_a_path_as_it_was_sent(deployed):
    assert deployed.http.post("/repeat/a%2Fb%2520c/").headers["x-target"] == "/repeat/a%2Fb%2520c/"


def test_the_task_has_its_policies_and_not_the_workers_rights(deployed):
    result = deployed.rollout(run=f"python ask.py synth-deploy-{deployed.name}_rollouts")
    assert json.loads(result["output"]) == [True, "ClientError"]
    assert not {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"} & result["env"].keys()


def test_a_poll_needs_dynamodb_alone(deployed):
    rollout_id, aws = deployed.rollout()["rollout_id"], deployed.site.stand_in
    aws.kill_workers()
    aws.kill_gateways()
    aws.calls()
    assert deployed.state(rollout_id)["status"] == "completed"
    # The deployment record, the task's routes, and the end. Later polls need only the last.
    assert aws.calls()["function"] == {"dynamodb:GetItem": 3}


def test_logs_are_read_past_a_page_and_followed_without_repeats(deployed):
    logs, group = deployed.site.stand_in.client("logs"), f"/aws/lambda/synth-deploy-{deployed.name}_logs"
    logs.create_log_stream(logGroupName=group, logStreamName="late")

    def write(seconds_ago, *messages):
        events = [
            {"timestamp": int((time.time() - seconds_ago) * 1000), "message": each} for each in messages
        ]
        logs.put_log_events(logGroupName=group, logStreamName="late", logEvents=events)

    write(0, *["probe again"] * 1200, "START RequestId: probe", "REPORT RequestId: probe\tStatus: timeout")
    command = [COMMAND, "logs", deployed.name, "--on", "lambda", "--follow"]
    with subprocess.Popen(command, env=deployed.site.env, stdout=subprocess.PIPE, text=True) as following:
        try:
            lines = (line.split()[-1] for line in following.stdout if "probe" in line)
            assert [next(lines) for _ in range(1201)] == ["again"] * 1200 + ["timeout"]
            write(5, "probe late")
            assert next(lines) == "late"
        finally:
            following.kill()


def test_requests_leave_no_routine_lines_and_aws_picks_out_a_rollouts(deployed):
    aws, group = deployed.site.stand_in, f"/aws/lambda/synth-deploy-{deployed.name}_logs"
    logs, rollout_id = aws.client("logs"), deployed.rollout()["rollout_id"]
    assert not logs.filter_log_events(logGroupName=group, filterPattern='"Duration:"')["events"]

    logs.create_log_stream(logGroupName=group, logStreamName="busy")
    events = [{"timestamp": int(time.time() * 1000), "message": "[other] chatter"}] * 2000
    logs.put_log_events(logGroupName=group, logStreamName="busy", logEvents=events)
    command = ("logs", deployed.name, "--on", "lambda", "--rollout", rollout_id)
    eventually(lambda: aws.calls() and "completed" in deployed.site.run(*command).stdout)
    assert aws.calls()["deployer"]["logs:FilterLogEvents"] == 1


def test_a_worker_takes_work_for_most_of_its_invocation(deployed):
    functions = deployed.site.stand_in.client("lambda").list_functions()["Functions"]
    (worker,) = (each for each in functions if f"{deployed.name}_w" in each["FunctionName"])
    default_timeout = 300
    assert (worker["Timeout"] - default_timeout) / worker["Timeout"] > 0.8


def test_there_is_no_shared_memory_and_few_descriptors(deployed):
    assert deployed.rollout(run="ulimit -Hn")["output"] == "1024\n"
    if can_mount():
        locking = deployed.rollout(run="python -c 'import multiprocessing as m; m.Lock()' 2>&1")
        assert "OSError" in locking["output"]


def test_a_small_function_in_a_region_with_the_earlier_time_limit(site, tmp_path):
    aws, task, flags = site.stand_in, project(tmp_path), ("--memory", 256, "--attempts", 1)
    aws.limit_timeouts(900)
    try:
        deployed = site.deploy(task, *flags)
        assert "only 900 s" in deployed.stderr
        aws.calls()
        again = ("lambda", project(tmp_path, "second"), "--name", deployed.name, "--no-session")
        assert site.run(*again).returncode == 0
        assert "cloudformation:UpdateStack" not in aws.calls()["deployer"]
        refused = site.run(*again, "--timeout", 1000)
        assert (refused.returncode, "at most 840 s" in refused.stderr) == (2, True), refused.stderr
    finally:
        aws.limit_timeouts()

    # It has no --policy, and still knows its region.
    assert deployed.rollout(run="echo $AWS_REGION $AWS_DEFAULT_REGION")["output"] == "us-east-1 us-east-1\n"
    hungry = deployed.wait(deployed.submit(megabytes=300, sleep=60))
    assert (hungry["status"], "memory" in json.dumps(hungry)) == ("failed", True), hungry


def test_rollout_objects_expire_and_the_token_is_a_secure_string(deployed):
    aws = deployed.site.stand_in
    rules = aws.client("s3").get_bucket_lifecycle_configuration(Bucket=bucket_of(aws, deployed.name))["Rules"]
    assert [rule["Expiration"]["Days"] for rule in rules if rule["Filter"].get("Prefix") == "rollouts/"] == [
        8
    ]
    stored = aws.client("ssm").get_parameters_by_path(Path=f"/synth-deploy/{deployed.name}", Recursive=True)
    assert [each["Type"] for each in stored["Parameters"]] == ["SecureString"]


def heavy_wheel(folder, parts):
    with zipfile.ZipFile(
        folder / "heavy-1-py3-none-any.whl", "w", zipfile.ZIP_DEFLATED, compresslevel=1
    ) as wheel:
        for index in range(parts):
            wheel.writestr(f"heavy/part{index}.bin", bytes(52 * 2**20))
        wheel.writestr(
            "heavy/__init__.py", "import glob\ndef main(): print(len(glob.glob(__path__[0] + '/*.bin')))"
        )
        wheel.writestr("heavy-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: heavy\nVersion: 1\n")
        wheel.writestr(
            "heavy-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr("heavy-1.dist-info/entry_points.txt", "[console_scripts]\nheavy = heavy:main\n")
        record = [f"{each.filename},,{each.file_size}\n" for each in wheel.infolist()]
        wheel.writestr("heavy-1.dist-info/RECORD", "".join(record))
    return project(folder / "task", **{"requirements.txt": "starlette\n../heavy-1-py3-none-any.whl\n"})


def test_packages_past_the_size_of_a_layer_are_unpacked_from_s3(site, tmp_path):
    deployed = site.deploy(heavy_wheel(tmp_path, parts=5))
    assert deployed.rollout(run="heavy")["output"] == "5\n"
    assert sum("packages-" in key for key in code_objects(site.stand_in, deployed.name)) == 5


@pytest.mark.parametrize(
    ("flags", "code", "said"),
    [
        (["--command", "deno server.js"], 3, "needs deno.*modal"),
        (["--command", "A=1 exec deno server.js"], 3, "needs deno.*modal"),
        (["--command", "./serve"], 3, "needs deno.*modal"),
        (["--timeout", 3600], 2, "at most 1740 s.*modal"),
        (["--memory", 20_000], 2, "at most 10240 MB"),
        (["--policy", "arn:aws:iam::aws:policy/${X}"], 2, "not a managed IAM policy"),
        (["--tag", "synth-deploy=other"], 2, "reserved"),
    ],
)
def test_what_lambda_cannot_run_is_refused_before_any_upload(site, tmp_path, flags, code, said):
    write_files(tmp_path, {"task.py": TASK, "server.js": "", "serve": "#!/usr/bin/env deno\n"})
    (tmp_path / "serve").chmod(0o755)
    site.stand_in.calls()
    refused = site.run("lambda", tmp_path, *flags)
    assert refused.returncode == code
    assert re.search(said, " ".join(refused.stderr.split()))
    assert set(site.stand_in.calls()["deployer"]) <= {
        "sts:GetCallerIdentity",
        *("dynamodb:GetItem", "dynamodb:BatchGetItem"),
        "ssm:GetParameter",
        "lambda:Get",
        *("ssm:PutParameter", "ssm:DeleteParameters"),  # The lease
    }


def test_too_much_is_refused_with_the_largest_named(site, tmp_path):
    task, home = project(tmp_path / "task"), tmp_path / "home"
    with open(task.with_name("weights.bin"), "wb") as sparse:
        sparse.truncate(6 * 2**30)
    refused = site.run(
        "lambda", task, "--include", "weights.bin", "--dry-run", env={"SYNTH_DEPLOY_HOME": str(home)}
    )
    assert refused.returncode == 3
    assert max(each.stat().st_size for each in home.rglob("*")) < 2**30  # It was not copied first.
    assert re.search(r"limit is 6,144 MiB.*6,144 MiB weights.bin.*anyio", " ".join(refused.stderr.split()))
