"""A model call is seen through any client, and only an error that a prompt can cause is scored."""

import json
import shutil
import socket
import textwrap
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.harness import eventually, write_files
from tests.support.provider import TOKENS_IN, TOKENS_OUT, certificate, providing, refusal
from tests.support.tasks import copy_task, reward

pytestmark = [pytest.mark.loopback, pytest.mark.on("local")]
BARE_CLIENTS = ("http_client", "socket", "asyncio", "uvloop", "h2")
ROWS = """
    @app.get("/program")
    def program():
        return {"seed_candidate": {"system": "Hi"}}

    @app.get("/dataset")
    def dataset():
        return {"splits": {"train": 2, "test": 2}}

    @app.post("/dataset/rows")
    def rows(query: dict):
        return {"rows": [{"seed": seed} for seed in query["seeds"]]}
"""
READS_A_KEY = """
    import os, subprocess
    from fastapi import FastAPI

    app = FastAPI()

    @app.post("/rollout")
    def rollout():
        subprocess.run(["true"], env=dict(os.environ) | os.environ.copy())
        return {{"reward": len(os.environ.get("{}", ""))}}
"""
MIXES_CLIENTS = """
    import http.client, _socket
    import fastapi

    app, left_open = fastapi.FastAPI(), []

    @app.post("/rollout")
    def rollout():
        left_open.append(seen := http.client.HTTPConnection({host!r}))
        seen.request("POST", "/v1/chat/completions", b'{{"model": "m", "prompt": "hello"}}')
        seen.getresponse().read()
        left_open.append(compiled := _socket.socket())
        compiled.connect(("127.0.0.1", {port}))
        return {{"reward": 1}}
"""


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return certificate(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="module")
def asking(account, tmp_path_factory, authority):
    folder = write_files(tmp_path_factory.mktemp("bare"), {"requirements.txt": "fastapi\nh2\nuvloop"})
    shutil.copy(Path(__file__).parents[1] / "tasks/bare_clients.py", folder)
    shutil.copy(authority, folder)
    # A module of the task's own may have the name of a library that we hook.
    write_files(folder, {"urllib3.py": "", "httpx.py": "", "requests.py": ""})
    task = copy_task("asking", folder)
    task.write_text(f"{task.read_text()}\nimport httpx, requests, urllib3\nfrom bare_clients import *\n")
    flags = ("--no-check", "--attempts", 1, "--slots", 8, "--include", authority.name)
    return account.deploy(task, *flags, "--env", f"SSL_CERT_FILE={authority.name}")


@pytest.fixture
def provider():
    with providing() as provider:
        yield provider


def ask(deployed, provider, **request):
    return deployed.rollout(policy={"base_url": provider.url}, **request)


def fault_of(result):
    assert result["status"] == "failed", result
    return result["synth_deploy"].get("provider_fault")


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
@pytest.mark.parametrize("client", BARE_CLIENTS)
def test_a_client_without_a_hook_is_counted_and_never_scored_on_a_fault(asking, authority, client, tls):
    faults = {"none": None, "429": refusal(429), "drop": "drop", "cut": "cut", "401": refusal(401)}
    with providing(certificate=authority if tls else None) as provider:
        provider.faults |= {f"<{name}>": [fault] for name, fault in faults.items()}
        asked = {"policy": {"base_url": provider.url}, "client": client}
        ids = [asking.submit(**asked, say=f"<{name}>", model=name, stream=name == "cut") for name in faults]
        clean, *disturbed, refused = map(asking.wait, ids)
    for result in (clean, *disturbed):
        assert (reward(result), result["synth_deploy"]["attempts"]) == (1, 1 if result is clean else 2), (
            result
        )
        (call,) = result["synth_deploy"]["calls"]
        assert (call["input_tokens"], call["output_tokens"], call["reply"]) == (
            TOKENS_IN,
            TOKENS_OUT,
            "all right",
        )
    assert fault_of(refused) == "key"


def test_a_call_through_a_proxy_is_recorded_under_its_own_host(asking, provider):
    provider.faults["hello"] = [refusal(404, "No such model")]
    result = ask(asking, provider, client="proxy")
    assert (fault_of(result), result["synth_deploy"]["calls"][0]["host"]) == ("request", "models.invalid")


@pytest.mark.parametrize("client", ["urllib", *BARE_CLIENTS[:4]])
def test_an_untrusted_certificate_is_a_fault(asking, tmp_path, client):
    with providing(certificate=certificate(tmp_path)) as provider:
        assert fault_of(ask(asking, provider, client=client)) == "certificate"


@pytest.mark.parametrize("client", ["socket", "asyncio", "uvloop"])
def test_a_call_that_cannot_connect_runs_the_rollout_again(asking, client):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        rollout_id = asking.submit(policy={"base_url": f"http://127.0.0.1:{port}/v1"}, client=client)
        eventually(
            lambda: f"[{rollout_id}] attempt 1 does not count" in asking.site.run("logs", asking.name).stdout
        )
    with providing(port=port):
        assert reward(asking.wait(rollout_id)) == 1


@pytest.mark.parametrize(
    ("status", "error", "fault"),
    [
        (400, "You have reached your specified API usage limits.", "balance"),
        (400, {"message": "Organization has blocked API access.", "code": "blocked_api_access"}, "balance"),
        (400, {"message": "Please pass a valid API key", "status": "INVALID_ARGUMENT"}, "key"),
        (400, "Incorrect API key provided: xa***.", "key"),
        (404, {"message": "The model `gpt-4o-mimi` does not exist", "code": "model_not_found"}, "request"),
        (404, {"message": "No such deployment.", "code": "DeploymentNotFound"}, "request"),
        (400, {"message": "'max_tokens' is not supported", "code": "unsupported_parameter"}, "request"),
        (400, "Unrecognized request argument supplied: content_filter", "request"),
        (404, "Model use case details have not been submitted for this account.", "request"),
        (400, "Invocation of this model with on-demand throughput isn't supported.", "request"),
        (400, "Operation not allowed", "request"),
        (400, {"message": "Over the limit.", "type": "ServiceQuotaExceededException"}, "quota"),
        (424, "The model could not process it.", "request"),
        (429, "Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 31538.", "quota"),
        (413, "Request too large for model `llama` on tokens per minute (TPM): Limit 6000", "quota"),
        (410, "This model is retired. The next has a longer maximum context length.", "request"),
        (400, "This model is deprecated. Use one with a larger context window.", "request"),
        (
            400,
            "Its maximum context length is 8192 tokens (20 in the messages, 9000 in the completion)",
            "request",
        ),
        (418, "Nobody has seen this before.", "request"),
        (200, "Nobody has seen this before.", "request"),
        (400, "[{'type': 'missing', 'input': {'content': 'Apply our content policy.'}}]", "request"),
    ],
)
def test_an_error_that_no_prompt_causes_is_never_scored(asking, provider, status, error, fault):
    provider.faults["hello"] = [(status, {"error": error}, {})]
    result = ask(asking, provider)
    assert fault_of(result) == fault
    assert (error if isinstance(error, str) else error["message"]) in result["status_detail"]


@pytest.mark.parametrize(
    "error",
    [
        {"message": "prompt is too long: 210000 tokens > 200000 maximum"},
        {"message": "The response was filtered.", "code": "content_filter"},
        {"message": "Failed to call a function. Please adjust your prompt.", "code": "tool_use_failed"},
    ],
)
@pytest.mark.parametrize("client", ["urllib", "socket"])
def test_an_error_that_a_prompt_causes_is_scored(asking, provider, client, error):
    provider.faults["hello"] = [(400, {"error": error}, {})]
    assert reward(ask(asking, provider, client=client)) == 0


def test_a_daily_quota_says_when_it_resets(asking, provider):
    provider.faults["hello"] = [refusal(429, "Limit 1000 requests per day. Please try again in 18h2m3.5s.")]
    result = ask(asking, provider)
    assert (fault_of(result), "resets in 18 h 2 min, at " in result["status_detail"]) == ("quota", True)


@pytest.mark.parametrize(
    ("route", "reply", "fault"),
    [
        ("/v1/chat/completions", {"code": 1113, "msg": "Please top up."}, "request"),
        ("/v1/messages", {"detail": "Please top up."}, "request"),
        ("/v1beta/models/m:generateContent", "Please top up.", "request"),
        ("/never/heard/of", {"statusCode": 402, "body": "Please top up."}, "balance"),
    ],
)
def test_a_success_that_holds_no_answer_is_never_scored(asking, provider, route, reply, fault):
    provider.faults["hello"] = [(200, reply, {})]
    result = asking.rollout(post={"url": provider.root + route, "body": {"model": "m", "prompt": "hello"}})
    assert (fault_of(result), "Please top up." in result["status_detail"]) == (fault, True)


@pytest.mark.parametrize("route", ["/api/v1/messages", "/v2/chat"])
def test_a_service_with_a_route_like_a_providers_may_answer_in_its_own_way(asking, provider, route):
    provider.faults["hello"] = [(200, {"reply": "all right"}, {})]
    result = asking.rollout(post={"url": provider.root + route, "body": {"prompt": "hello"}})
    assert (result["status"], len(provider.requests)) == ("completed", 1), result


@pytest.mark.parametrize(
    "fault",
    [
        refusal(503, "The content filter is unavailable."),
        refusal(500, "The content filter has failed."),
        refusal(429, "Too many requests for this context window tier."),
        (200, {"choices": [{"message": {"content": "all"}, "finish_reason": "abort"}]}, {}),
        (200, {"choices": [{"message": {"content": "all"}, "finish_reason": "network_error"}]}, {}),
        (200, {"choices": [{"message": {"content": None}, "finish_reason": None}]}, {}),
        (200, {"usageMetadata": {"promptTokenCount": 9}, "modelVersion": "gemini-2.5-pro"}, {}),
        (200, {"candidates": [{"content": {"parts": [{"text": "all"}]}, "finishReason": "OTHER"}]}, {}),
        (200, {"candidates": [{"finishReason": "PUP_LIMITED_DISABLED"}]}, {}),
        (200, {"content": [{"type": "text", "text": "all"}], "stop_reason": "server_timeout"}, {}),
        (200, {"choices": [{"message": {"content": ""}, "finish_reason": "engine_stopped"}]}, {}),
        (200, {"choices": [{"text": "all", "stop_reason": None, "finish_reason": "abort"}]}, {}),
        (200, {"choices": [{"text": "all", "finish_reason": "stop"}], "finish_reason": "error"}, {}),
    ],
)
def test_trouble_that_looks_like_an_answer_is_waited_out(asking, provider, fault):
    provider.faults["hello"] = [fault]
    assert "all right" in ask(asking, provider)["said"]


@pytest.mark.parametrize(
    "reply",
    [
        {"choices": [{"message": {"content": "all"}, "finish_reason": "halted"}]},
        {"choices": [{"message": {"content": ""}, "finish_reason": "stop", "stop_reason": "FAIL"}]},
        {"choices": [{"message": {"content": None}, "finish_reason": "length"}]},
        {"candidates": [{"finishReason": "RECITATION"}]},
        {"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]},
        {"content": [], "stop_reason": "refusal"},
        {"output": [{"content": "all"}], "status": "completed", "metadata": {"stop_reason": "failed"}},
        {"response": "", "done": True, "done_reason": "load"},
        {"results": [{"outputText": "all", "completionReason": "FINISHED"}]},
        {"results": [{"outputText": "all", "completionReason": "STOP_CRITERIA_MET"}]},
        {"artifacts": [{"base64": "AAAA", "finishReason": "SUCCESS"}]},
        {"content": [{"type": "text", "text": "{"}], "stop_reason": "schema_enforcement_failed"},
        {"output": {"message": {"content": []}}, "stopReason": "guardrail_intervened"},
    ],
)
def test_an_ending_that_comes_with_text_or_that_a_prompt_can_cause_is_scored(asking, provider, reply):
    provider.faults["hello"] = [(200, reply, {})]
    result = asking.rollout(post={"url": f"{provider.url}/invoke", "body": {"model": "m", "prompt": "hello"}})
    assert len(result["synth_deploy"]["model_usage"]) == 1
    assert (result["status"], len(provider.requests)) == ("completed", 1), result


def test_a_try_that_was_billed_and_sent_again_is_counted(asking, provider):
    usage = {"prompt_tokens": 1000, "completion_tokens": 500}
    provider.faults["hello"] = [(200, {"choices": [{"finish_reason": "error"}], "usage": usage}, {})]
    (spent,) = ask(asking, provider)["synth_deploy"]["model_usage"]
    assert (spent["input_tokens"], spent["output_tokens"]) == (1000 + TOKENS_IN, 500 + TOKENS_OUT)


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({"model": "gpt-5-mini"}, 25_000),
        ({"model": "o3", "max_completion_tokens": 900}, 900),
        ({"model": "m", "reasoning_effort": "low", "max_tokens": 900}, 900),
        ({"model": "gpt-5.1", "reasoning_effort": "none"}, 3),
        ({"model": "gpt-4o", "max_tokens": 900}, 3),
    ],
)
def test_a_reply_without_usage_is_charged_for_reasoning_that_it_may_hide(asking, provider, options, tokens):
    provider.edit = lambda reply: reply | {"usage": None, "model": None}
    provider.faults["hello"] = [(200, {"error": {"code": 429}}, {})]
    body = {"prompt": "hello", **options}
    result = asking.rollout(post={"url": f"{provider.url}/chat/completions", "body": body})
    (spent,) = result["synth_deploy"]["model_usage"]
    assert spent["output_tokens"] == tokens + 1  # The refused try counts as one.


def test_a_busy_provider_and_a_blank_reply_are_waited_out(asking, provider):
    provider.faults["hello"] = [refusal(498, "At capacity"), "blank", (200, {"choices": []}, {})]
    result = ask(asking, provider)
    assert (reward(result), result["synth_deploy"]["attempts"], len(provider.requests)) == (1, 1, 4)


@pytest.mark.parametrize("client", ["urllib", "asyncio"])
@pytest.mark.parametrize(
    "ending",
    [
        [],
        [{"type": "error", "code": "server_error", "message": "Oops"}],
        [{"choices": [{"index": 1, "delta": {}, "finish_reason": "stop"}]}],
        [{"candidates": [{"finishReason": "OTHER"}]}],
        [{"choices": [{"finish_reason": "error"}]}, {"choices": [{"finish_reason": "stop"}]}],
    ],
    ids=["nothing", "an error", "another choice's", "for no stated reason", "an error, then a stop"],
)
def test_a_stream_that_ends_unfinished_is_never_scored(asking, provider, client, ending):
    provider.faults["hello"] = [[{"choices": [{"delta": {"content": "all"}}]}, *ending]]
    result = ask(asking, provider, client=client, stream=True)
    assert ("right" in result["said"], result["synth_deploy"]["attempts"]) == (True, 2)
    assert sum(each.get("estimated_calls", 0) for each in result["synth_deploy"]["model_usage"]) == 1


@pytest.mark.parametrize("client", ["urllib", "asyncio"])
def test_a_provider_that_hangs_past_the_tasks_deadline_is_not_scored(asking, provider, client):
    provider.faults["hello"] = ["hang"]
    result = ask(asking, provider, client=client, deadline=2)
    assert (reward(result), result["synth_deploy"]["attempts"] > 1) == (1, True)


@pytest.mark.parametrize("client", ["urllib", "socket"])
def test_only_a_call_that_asks_the_same_makes_up_for_a_failed_one(asking, provider, client):
    provider.faults["first"] = [refusal(404), refusal(404)]
    recovered = ask(asking, provider, client=client, model="first", then={"model": "second"})
    assert (reward(recovered), recovered["synth_deploy"]["attempts"]) == (1, 1)
    graded = {"model": "grader", "messages": [{"role": "user", "content": "Grade this empty answer."}]}
    assert fault_of(ask(asking, provider, client=client, model="first", then=graded)) == "request"


@pytest.mark.parametrize(
    ("model", "content", "recovers"),
    [
        ("first", "hello\nReply in JSON.", True),
        ("first", "Grade the answer to: hello", False),
        ("grader", "hello\nAnswer:\nIs that right?", False),
        ("embedder", "", False),
    ],
)
def test_a_call_that_quotes_a_failed_one_does_not_make_up_for_it(asking, provider, model, content, recovers):
    provider.faults["first"] = [refusal(400, "response_format is not supported")]
    then = {"model": model, "messages": [{"role": "user", "content": content}]}
    assert ask(asking, provider, model="first", then=then)["status"] == (
        "completed" if recovers else "failed"
    )


@pytest.mark.parametrize(("turns", "attempts"), [(1, 1), (2, 2)], ids=["retry", "samples"])
def test_another_sample_does_not_make_up_for_a_lost_one(asking, provider, turns, attempts):
    provider.faults["hello"] = [refusal(503)]
    result = ask(asking, provider, client="socket", then={}, turns=turns)
    assert (reward(result), result["synth_deploy"]["attempts"]) == (1, attempts)


def test_a_later_call_does_not_hide_a_failure_to_connect_to_the_policy(asking, authority):
    with providing(certificate=authority) as provider:
        assert reward(ask(asking, provider)) == 1
        result = ask(
            asking, provider, client="distrusting_at_first", then={"messages": [], "prompt": "Grade"}
        )
    assert fault_of(result) == "certificate"


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/messages", {"channel": "news", "text": "hello"}),
        ("/cars", {"model": "T", "temperature": 21, "note": "hello"}),
        ("/logs", {"model": "m", "prompt": "hello", "completion": "Hi", "max_tokens": 9}),
        ("/grade", {"model": "m", "input": "hello", "answer": "Hi"}),
        ("/traces", {"batch": [{"model": "m", "messages": [{"role": "user", "content": "hello"}]}]}),
    ],
)
def test_an_ordinary_request_is_left_alone(asking, provider, route, body):
    provider.faults["hello"] = [refusal(503)]
    result = asking.rollout(
        post={"url": provider.root + route, "body": body}, policy={"base_url": provider.url}
    )
    assert ("503" in result["said"], "calls" in result["synth_deploy"], len(provider.requests)) == (
        True,
        False,
        1,
    )


def test_a_post_that_looks_like_a_call_and_is_acknowledged_is_sent_once(asking, provider):
    provider.faults["hello"] = [(202, {}, {})]
    result = asking.rollout(post={"url": f"{provider.root}/logs", "body": {"model": "m", "prompt": "hello"}})
    assert (result["said"], "calls" in result["synth_deploy"], len(provider.requests)) == ("{}", False, 1)


def test_a_key_that_came_with_a_base_url_is_sent_to_no_other_host(site, provider, tmp_path):
    task = copy_task("asking", write_files(tmp_path, {"requirements.txt": "fastapi"}))
    flags = ("--no-check", "--base-url", provider.url, "--secret", "OPENAI_API_KEY")
    deployed = site.deploy(task, *flags, env={"OPENAI_API_KEY": "sk-only-a-dummy"})
    with providing() as other:
        refused = ask(deployed, other)
    assert (refused["status"], other.requests) == ("failed", [])
    assert "--base-url" in refused["status_detail"]
    assert reward(ask(deployed, provider)) == 1


def test_a_call_that_is_seen_does_not_make_the_unseen_ones_free(site, provider, tmp_path):
    task = copy_task("asking", write_files(tmp_path, {"requirements.txt": "fastapi"}))
    task.write_text(task.read_text() + textwrap.dedent(ROWS))
    deployed = site.deploy(task, "--allow-unseen-calls", "--no-check", "--base-url", provider.url)

    def dollars(policy):
        flags = ("--model", policy, "--base-url", provider.url, "--price", "m=1,1", "--price", "other=1,1")
        evaluated = site.run("eval", deployed.name, *flags, "--seeds", 0, "--json")
        return json.loads(evaluated.stdout)["results"][0]["dollars"]

    assert (dollars("openai/m") > 0, dollars("openai/other")) == (True, None)


def test_a_private_authority_is_named_in_the_hint(site, authority, tmp_path):
    with providing(certificate=authority) as provider:
        stopped = site.run("local", copy_task("asking", tmp_path), "--base-url", provider.url, "--no-session")
    said = " ".join(stopped.stderr.split())
    assert (stopped.returncode, "--env SSL_CERT_FILE=" in said, "--secret" in said) == (5, True, False)


def test_a_task_that_reads_a_model_key_and_shows_no_call_is_stopped(site, tmp_path):
    def task_reading(name):
        files = {"task.py": READS_A_KEY.format(name) + ROWS, "requirements.txt": "fastapi"}
        return write_files(tmp_path / name, files) / "task.py"

    key, flags = {"OPENAI_API_KEY": "sk-only-a-dummy"}, ("--secret", "OPENAI_API_KEY")
    for_the_proposer = site.deploy(task_reading("OTHER"), *flags, env=key)
    assert "unseen_calls" not in for_the_proposer.rollout()["synth_deploy"]

    stopped = site.run("local", task := task_reading("OPENAI_API_KEY"), *flags, "--no-session", env=key)
    assert (stopped.returncode, "--allow-unseen-calls" in stopped.stderr) == (5, True)
    allowed = site.deploy(task, *flags, "--allow-unseen-calls", env=key)
    evaluated = site.run("eval", allowed.name, "--seeds", 0, "--json")
    assert evaluated.returncode == 0, evaluated.stderr
    assert json.loads(evaluated.stdout)["results"][0]["dollars"] is None


@pytest.mark.parametrize("to_the_model", [True, False], ids=["to the model", "to another server"])
def test_a_connection_from_compiled_code_to_the_model_stops_a_trial_that_shows_calls(
    site, provider, tmp_path, to_the_model
):
    with providing() as other:
        port = urlsplit((provider if to_the_model else other).url).port
        source = MIXES_CLIENTS.format(host=f"localhost:{urlsplit(provider.url).port}", port=port)
        files = {"task.py": source + ROWS, "requirements.txt": "fastapi"}
        task = write_files(tmp_path, files) / "task.py"
        if to_the_model:
            stopped = site.run("local", task, "--no-session")
            said = " ".join(stopped.stderr.split())
            assert stopped.returncode == 5
            assert f"connected to localhost:{port}" in said and "--allow-unseen-calls" in said
        else:
            assert reward(site.deploy(task).rollout()) == 1


def test_a_command_that_names_a_model_key_and_shows_no_call_is_stopped(site, tmp_path):
    server = """
        const reward = Number(Boolean(process.env.GROQ_API_KEY));
        require("http").createServer((request, response) => {
          response.writeHead(request.method == "POST" ? 200 : 404).end(JSON.stringify({ reward }));
        }).listen(process.env.PORT, "127.0.0.1");
    """
    flags = ("--command", "node task.js", "--secret", "GROQ_API_KEY", "--no-session")
    folder = write_files(tmp_path, {"task.js": server})
    stopped = site.run("local", folder, *flags, env={"GROQ_API_KEY": "only-a-dummy"})
    assert (stopped.returncode, "policy.base_url" in stopped.stderr) == (5, True)
