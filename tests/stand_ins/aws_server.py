"""Runs in ministack's environment. Its one argument is its settings, which `aws.running` gives as JSON.

Brings ministack closer to AWS where a deployment can tell, and adds the controls under /_stand_in/.
"""

import asyncio
import base64
import collections
import contextlib
import contextvars
import functools
import gc
import json
import math
import os
import random
import re
import signal
import sys
import threading
import time
import types
from resource import RLIMIT_NOFILE, getrlimit, setrlimit

import uvicorn
from ministack import app as ministack
from ministack.core import iam_actions, iam_evaluator, lambda_runtime
from ministack.core.responses import error_response_json, json_response
from ministack.services import cloudformation, cloudwatch_logs, dynamodb, lambda_svc, sqs
from ministack.services.cloudformation import provisioners, stacks

from tests.stand_ins.aws_instances import around, limits, settings

PAYLOAD_LIMIT = 6 * 2**20
LOG_PAGE = 500
FORBIDDEN_URL = (
    "User: arn:aws:iam::000000000000:user/deployer is not authorized to perform: "
    "lambda:CreateFunctionUrlConfig with an explicit deny in a service control policy"
)
RAW_TARGET = "x-stand-in-target"

faults = types.SimpleNamespace(store_failures=0, repeated_messages=0, dice=random.Random(0))
invocations = collections.deque(maxlen=200_000)
calls = {"deployer": collections.Counter(), "function": collections.Counter()}
table_units = collections.Counter()
refusals = collections.defaultdict(list)
organization = types.SimpleNamespace(forbids_public_urls=False)
network = types.SimpleNamespace(latency=0)
recent_requests = collections.deque(maxlen=10 * int(os.environ["LAMBDA_ACCOUNT_CONCURRENCY"]))
lists_all_stacks = contextvars.ContextVar("lists_all_stacks", default=False)
cold_starts = collections.defaultdict(lambda: threading.Semaphore(2))


class Refusal(BaseException):
    """Passes ministack's own handlers on its way to `serve`."""


def role_of(config):
    if config["Handler"].endswith("runner.handler"):
        return "runner"
    return "gateway" if config["Handler"].endswith(("gateway", "gateway.handler")) else "worker"


def from_function(headers):
    return "Credential=ASIA" in headers.get("authorization", "")


@around(lambda_svc, "acquire_worker")
def spare_cold_starts(original, name, config, *args, **options):
    """While two gateways start, further requests wait for any that is free. On AWS each would start one."""
    if not settings["quick_starts"] or role_of(config) != "gateway":
        return original(name, config, *args, **options)
    while not (starts := cold_starts[name]).acquire(timeout=0.02):
        if (found := original(name, config, *args, **options, max_concurrency=1))[0]:
            return found
    try:
        worker, reason = original(name, config, *args, **options)
        with contextlib.suppress(RuntimeError):  # The invocation tries again, and reports it.
            lambda_runtime.ensure_spawned(worker)
        return worker, reason
    finally:
        starts.release()


@around(lambda_svc, "_build_function_url_event")
def keep_the_target_as_sent(original, *args, **options):
    event = original(*args, **options)
    event["rawPath"], _, event["rawQueryString"] = event["headers"].pop(RAW_TARGET).partition("?")
    return event


def is_over_the_request_rate(now):
    """Lambda takes ten requests a second for each execution of the quota."""
    if len(recent_requests) == recent_requests.maxlen and now - recent_requests[0] < 1:
        return True
    recent_requests.append(now)
    return False


@around(lambda_svc, "_execute_function")
def limit_and_time(original, function, event):
    def too_large(payload):
        return len(json.dumps(payload, ensure_ascii=False).encode(errors="replace")) > PAYLOAD_LIMIT

    refusal = {"error": True, "body": {"errorType": "Function.ResponseSizeTooLarge", "errorMessage": "6 MB"}}
    if too_large(event):
        return (
            {"body": {"statusCode": 413, "body": '{"Message":"Request too large"}'}}
            if "rawPath" in event
            else refusal
        )
    config, started = function.get("config") or function, time.time()
    if "rawPath" in event and is_over_the_request_rate(started):
        result = {"throttle": True, "body": {"statusCode": 429, "body": '{"Message":"Rate Exceeded."}'}}
    else:
        result = original(function, event)
    invocations.append(
        {
            "function": config["FunctionName"],
            "role": role_of(config),
            "memory_mb": int(config["MemorySize"]),
            "started": started,
            "seconds": time.time() - started,
            "throttled": bool(result.get("throttle")),
        }
    )
    return refusal if too_large(result.get("body")) else result


def log_group_of(config):
    """None if it does not exist. AWS makes no log group, since the roles may not."""
    name = config["LoggingConfig"]["LogGroup"]
    return lambda_svc._run_with_function_config_scope(config, cloudwatch_logs._log_groups.get, name)


def log_each_line_as_it_comes(worker):
    """ministack would log an invocation's output at its end, and hold late lines until the next one."""
    process = worker._proc
    new = {"events": [], "firstEventTimestamp": None, "lastEventTimestamp": None}
    for line in (line.rstrip("\n") for line in process.stderr):
        worker._stderr_queue.put(line)  # For the message of an instance that fails to start
        if (group := log_group_of(worker.config)) is not None:
            now = int(time.time() * 1000)
            stream = group["streams"].setdefault(f"instance-{process.pid}", new | {"creationTime": now})
            event = {"timestamp": now, "message": line, "ingestionTime": now}
            cloudwatch_logs._append_log_events(stream, [event])


lambda_runtime.Worker._read_stderr = log_each_line_as_it_comes
lambda_runtime.Worker._drain_stderr_bounded = lambda_runtime.Worker._drain_stderr


@around(lambda_svc, "_emit_lambda_logs")
def log_routine_lines(original, function, request_id, _output, *args, **options):
    """At level WARN, AWS omits them."""
    logging = (config := function.get("config") or function)["LoggingConfig"]
    if log_group_of(config) and (logging.get("LogFormat"), logging.get("SystemLogLevel")) != ("JSON", "WARN"):
        original(function, request_id, "", *args, **options)


@around(iam_evaluator, "parse_policy_document")
def parse_each_policy_once(original, document, parsed={}):  # noqa: B006
    if (text := document if isinstance(document, str) else json.dumps(document)) not in parsed:
        parsed[text] = original(document)
    return parsed[text]


@around(iam_actions, "extract_iam_action")
def name_and_count_calls(original, service, method, path, headers, *rest):
    action = original(service, method, path, headers, *rest)
    if "/event-source-mappings/" in path.rstrip("/"):  # ministack misnames or does not check these.
        action = {"GET": "lambda:GetEventSourceMapping", "PUT": "lambda:UpdateEventSourceMapping"}.get(method)
    calls["function" if from_function(headers) else "deployer"][action or f"{service}:{method.title()}"] += 1
    query = rest[1]
    lists_all_stacks.set(action == "cloudformation:DescribeStacks" and "StackName" not in query)
    if organization.forbids_public_urls and action == "lambda:CreateFunctionUrlConfig":
        raise Refusal("AccessDeniedException", FORBIDDEN_URL)
    if refusals[action]:
        raise Refusal(*refusals[action].pop())
    return action


@around(iam_evaluator, "enforce")
def need_the_right_to_list_stacks(original, key, action, *args, **options):
    denied = original(key, action, *args, **options)
    if not denied and lists_all_stacks.get():
        return original(key, "cloudformation:ListStacks", *args, **options)
    return denied


@around(iam_actions, "extract_resource_arn")
def scope_parameter_calls(original, service, method, path, headers, body, query, region, account):
    """AWS checks the deployer's calls against a parameter's ARN, where ministack would ask for `*`."""
    request = json.loads(body) if service == "ssm" and not from_function(headers) else {}
    if name := request.get("Path") or next(iter(request.get("Names", [])), None):
        return f"arn:aws:ssm:{region}:{account}:parameter{name}"
    return original(service, method, path, headers, body, query, region, account)


@around(dynamodb, "handle_request")
async def fail_store_calls(original, method, path, headers, *rest):
    roll = faults.dice.random() if from_function(headers) else 1
    if roll < faults.store_failures / 2:
        return error_response_json("ThrottlingException", "Injected before the call took effect", 400)
    reply = await original(method, path, headers, *rest)
    if roll < faults.store_failures:
        return error_response_json("InternalServerError", "Injected after the call took effect", 500)
    return reply


@around(dynamodb, "handle_request")
async def count_table_units(original, method, path, headers, body, *rest):
    """As DynamoDB bills them: a write by the KB, also if it is refused, and a read by 4 KB."""
    reply = await original(method, path, headers, body, *rest)
    operation, request, answer = (
        headers["x-amz-target"].partition(".")[2],
        json.loads(body),
        json.loads(reply[2]),
    )
    if operation in ("PutItem", "DeleteItem"):
        item = request.get("Item") or answer.get("Attributes") or request["Key"]
        table_units[f"write {kind_of(item)}"] += math.ceil(item_bytes(item) / 1024)
        table_units["write index"] += "kind" in item and reply[0] == 200
    elif operation in ("GetItem", "BatchGetItem"):
        (asked,) = request.get("RequestItems", {"": request}).values()
        found = [answer["Item"]] if "Item" in answer else next(iter(answer.get("Responses", {}).values()), [])
        sizes = {json.dumps(item.get("id")): item_bytes(item) for item in found}
        for key in asked.get("Keys") or [asked["Key"]]:
            units = math.ceil(sizes.get(json.dumps(key.get("id")), 1) / 4096)
            table_units[f"read {kind_of(key)}"] += units if asked.get("ConsistentRead") else units / 2
    elif operation in ("Query", "Scan"):
        table_units["read index"] += math.ceil(sum(map(item_bytes, answer.get("Items", []))) / 4096) or 1
    return reply


def item_bytes(item):
    def size(kind, value):
        if kind == "N":
            return math.ceil(len(value) / 2) + 1
        return len(base64.b64decode(value) if kind == "B" else str(value).encode())

    return sum(len(name) + size(*next(iter(typed.items()))) for name, typed in item.items())


def kind_of(item):
    """The first word of its key, such as `job`, or `log` for a session's journal."""
    return re.match(r"(?:shared-)?([a-z]*)", item.get("id", {}).get("S", ""))[1]


@around(cloudwatch_logs, "_filter_log_events")
def page_log_events(original, request):
    """ministack would stop at 10,000 events, with no token for the rest."""
    start, skip = (
        json.loads(request["nextToken"]) if "nextToken" in request else (request.get("startTime"), 0)
    )
    reply = original(request | {"startTime": start, "limit": skip + LOG_PAGE})
    events = json.loads(reply[2]).get("events", [])
    if reply[0] != 200 or len(events) < skip + LOG_PAGE:
        return reply if reply[0] != 200 else json_response({"events": events[skip:]})
    last = events[-1]["timestamp"]
    token = json.dumps([last, sum(event["timestamp"] == last for event in events)])
    return json_response({"events": events[skip:], "nextToken": token})


@around(stacks, "_validation_errors")
def refuse_a_table_that_exists(original, resources, *args):
    """Before anything is made, and only `DescribeEvents` tells why."""
    errors, stack_name = original(resources, *args), args[4]
    for logical_id, resource in resources.items():
        name = resource.get("Properties", {}).get("TableName", {})
        name = name.get("Fn::Sub", "").replace("${AWS::StackName}", stack_name) if name else ""
        if name in dynamodb._tables and logical_id not in cloudformation._stacks[stack_name]["_resources"]:
            reason = f"Resource of type '{resource['Type']}' with identifier '{name}' already exists."
            errors.append((logical_id, resource["Type"], "NAME_CONFLICT_VALIDATION", "", reason))
    return errors


def create_url_if_allowed(*args):
    if organization.forbids_public_urls:
        raise ValueError(FORBIDDEN_URL)
    return provisioners._lambda_url_create(*args)


provisioners._RESOURCE_HANDLERS["AWS::Lambda::Url"]["create"] = create_url_if_allowed


def create_function_within_limits(logical_id, properties, stack_name):
    if (seconds := properties.get("Timeout", 3)) > limits["function_seconds"]:
        raise ValueError(
            f"1 validation error detected: Value '{seconds}' at 'timeout' failed to satisfy constraint: "
            f"Member must have value less than or equal to {limits['function_seconds']}"
        )
    return provisioners._lambda_create(logical_id, properties, stack_name)


provisioners._RESOURCE_HANDLERS["AWS::Lambda::Function"]["create"] = create_function_within_limits


def delete_function_and_instances(name, properties):
    provisioners._lambda_delete(name, properties)
    lambda_runtime.invalidate_worker(name)


provisioners._RESOURCE_HANDLERS["AWS::Lambda::Function"]["delete"] = delete_function_and_instances


def repeat_messages(data, url):
    if faults.dice.random() < faults.repeated_messages:
        sqs._act_send_message(data, url)
    return sqs._act_send_message(data, url)


sqs._HANDLERS["SendMessage"] = repeat_messages


def kill(role, only_idle=False):
    with lambda_runtime._lock:  # Meanwhile no invocation takes an instance.
        workers = [worker for pool in lambda_runtime._workers.values() for worker in pool]
        workers = [worker for worker in workers if not (only_idle and worker.in_use)]
        processes = [worker._proc for worker in workers if role_of(worker.config) == role]
        living = [process for process in processes if process and process.poll() is None]
        for process in living:
            process.kill()
            process.wait()
    return len(living)


def set_faults(seed, **shares):
    vars(faults).update(shares, dice=random.Random(seed))


def refuse_once(call, code, message):
    refusals[call].append((code, message))


def take_invocations():
    return [invocations.popleft() for _ in range(len(invocations))]


def take_calls():
    taken = dict(calls)
    calls.update({caller: collections.Counter() for caller in taken})
    return taken


def take_table_units():
    taken = dict(+table_units)
    table_units.clear()
    return taken


CONTROLS = {
    "kill": kill,
    "faults": set_faults,
    "invocations": take_invocations,
    "calls": take_calls,
    "table_units": take_table_units,
    "refuse": refuse_once,
    "limits": limits.update,
    "network": vars(network).update,
    "organization": vars(organization).update,
}


async def serve(original, scope, receive, send):
    path = scope.get("path", "")
    if path.startswith("/_stand_in/"):
        body = b""
        while (part := await receive()).get("more_body"):
            body += part["body"]
        answer = CONTROLS[path.rpartition("/")[2]](**json.loads(body + part["body"]))
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": json.dumps(answer).encode()})
        return
    if network.latency:
        await asyncio.sleep(network.latency)
    if path.startswith("/_aws/lambda-url/"):
        target = b"/" + b"".join(scope["raw_path"].split(b"/", 4)[4:]) + b"?" + scope["query_string"]
        scope = scope | {"headers": [*scope["headers"], (RAW_TARGET.encode(), target)]}
    try:
        await original(scope, receive, send)
    except Refusal as refusal:
        code, message = refusal.args
        body = (
            f"<ErrorResponse><Error><Code>{code}</Code><Message>{message}</Message></Error></ErrorResponse>"
        )
        if path.startswith("/20"):  # Lambda's own API, whose paths start with a date
            body = json.dumps({"message": message})
        await send(
            {"type": "http.response.start", "status": 409, "headers": [(b"x-amzn-errortype", code.encode())]}
        )
        await send({"type": "http.response.body", "body": body.encode()})


def end_with_parent():
    sys.stdin.read()
    os.killpg(0, signal.SIGKILL)


threading.Thread(target=end_with_parent, daemon=True).start()
gc.set_threshold(100_000)  # It keeps much, and drops little that is in a cycle.
setrlimit(RLIMIT_NOFILE, [getrlimit(RLIMIT_NOFILE)[1]] * 2)
# ministack's own server reads and writes HTTP in Python, which is half the cost of a call.
uvicorn.run(
    functools.partial(serve, ministack.app),
    port=int(os.environ["GATEWAY_PORT"]),
    interface="asgi3",
    http="httptools",
    loop="uvloop",
    ws="none",
    log_level="warning",
    timeout_keep_alive=75,
    proxy_headers=False,
    server_header=False,
    date_header=False,
)
