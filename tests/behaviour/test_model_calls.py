"""A provider's trouble never becomes a reward, and every call is on record."""

import json
import random
import secrets
import time
import urllib.request
from itertools import pairwise, product

import pytest

from tests.support.harness import write_files
from tests.support.provider import TOKENS_IN, TOKENS_OUT, providing, refusal
from tests.support.tasks import SECRET, copy_task, reward

pytestmark = pytest.mark.loopback
PLAIN_CLIENTS = ("urllib", "requests", "urllib3", "httpx", "aiohttp", "child", "child_without_variables")
MAKERS_CLIENTS = ("openai", "async_openai", "responses", "groq", "anthropic", "google", "litellm")
UNSTREAMED_CLIENTS = ("dspy", "async_dspy", "interactions", "cohere")
LIBRARIES = (
    "aiohttp",
    "anthropic",
    "cohere",
    "dspy",
    "google-genai",
    "groq",
    "httpx",
    "litellm",
    "openai",
    "requests",
)
SERVER = """
import { createServer } from "node:http";
import { json } from "node:stream/consumers";
createServer(async (request, response) => {
  if (request.method != "POST") return response.writeHead(404).end();
  const { policy, say, stream, deadline } = await json(request);
  const url = policy?.base_url ?? process.env.OPENAI_BASE_URL;
  const body = JSON.stringify({ model: "m", stream, messages: [{ role: "user", content: say }] });
  const signal = AbortSignal.timeout(deadline ?? 1e5);
  const said = await fetch(`${url}/chat/completions`, { method: "POST", body, signal })
    .then((reply) => (reply.ok ? reply.text() : "")).catch(() => "");
  response.end(JSON.stringify({ reward: Number(said != ""), said }));
}).listen(process.env.PORT, "127.0.0.1");
"""


@pytest.fixture
def provider():
    with providing() as provider:
        yield provider


def deploy(site, folder, *flags, needs=(), env=None):
    write_files(folder, {"requirements.txt": "\n".join(["fastapi", *needs])})
    return site.deploy(copy_task("asking", folder), "--no-check", "--attempts", 1, *flags, env=env)


@pytest.fixture(scope="module")
def asking(account, tmp_path_factory):
    flags = ("--secret", "KEY", "--concurrency", 16, "--slots", 16)
    return deploy(account, tmp_path_factory.mktemp("asking"), *flags, env={"KEY": SECRET})


@pytest.fixture(scope="module")
def every_client(account, tmp_path_factory):
    return deploy(account, tmp_path_factory.mktemp("clients"), needs=LIBRARIES)


def one_call_task(folder, library, call, provider):
    source = f"""
        import os
        os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
        import fastapi, {library}

        app, URL, HELLO = fastapi.FastAPI(), {provider.root!r}, [dict(role="user", content="hello")]

        @app.post("/rollout")
        async def rollout():
            return dict(reward=int(bool({call})))
    """
    write_files(folder, {"task.py": source, "requirements.txt": "\n".join(["fastapi", *LIBRARIES])})
    return folder / "task.py"


def ask(deployed, provider, **request):
    return deployed.rollout(policy={"base_url": provider.url}, **request)


def ask_many(deployed, provider, count, **request):
    ids = [deployed.submit(policy={"base_url": provider.url}, **request) for _ in range(count)]
    return [deployed.wait(each) for each in ids]


def sent_directly(provider, stream):
    body = json.dumps({"model": "m", "messages": [], "stream": stream}).encode()
    with urllib.request.urlopen(f"{provider.url}/chat/completions", body) as response:
        return response.read().decode()


@pytest.mark.on("local")
@pytest.mark.parametrize(
    ("client", "stream"),
    [*product(PLAIN_CLIENTS + MAKERS_CLIENTS, [False, True]), *product(UNSTREAMED_CLIENTS, [False])],
)
def test_every_client_is_seen_and_sees_none_of_the_trouble(every_client, provider, client, stream):
    provider.faults["hello"] = [
        refusal(429),
        refusal(503, retry_after=0.01),
        "drop",
        *([] if stream else ["cut"]),
    ]
    result = ask(every_client, provider, client=client, stream=stream)
    assert (reward(result), result["synth_deploy"]["attempts"]) == (1, 1), result["said"]
    assert result["said"] == (sent_directly(provider, stream) if client in PLAIN_CLIENTS else "all right")
    (call,) = result["synth_deploy"]["calls"]
    assert (call["model"], call["input_tokens"], call["output_tokens"]) == ("m", TOKENS_IN, TOKENS_OUT)
    assert (call["messages"], call["reply"]) == ([{"role": "user", "content": "hello"}], "all right")
    assert call["throttled_seconds"] > 0


@pytest.mark.on("local")
@pytest.mark.parametrize("client", UNSTREAMED_CLIENTS)
def test_a_refused_key_is_a_fault_for_the_newer_clients_too(every_client, provider, client):
    provider.faults["hello"] = [refusal(401)]
    assert ask(every_client, provider, client=client)["synth_deploy"]["provider_fault"] == "key"


@pytest.mark.on("local")
@pytest.mark.parametrize("client", ["urllib", "requests", "requests_raw", "aiohttp", "async_openai"])
def test_a_stream_that_breaks_off_runs_the_rollout_again(every_client, provider, client):
    provider.faults["hello"] = ["cut"]
    result = ask(every_client, provider, client=client, stream=True)
    assert (reward(result), result["synth_deploy"]["attempts"]) == (1, 2), result
    assert result["synth_deploy"]["model_usage"][0]["calls"] == 2


def test_a_provider_that_allows_four_calls_at_once(asking):
    with providing(at_once=4, seconds=0.8) as provider:
        results = ask_many(asking, provider, 32, deadline=3)
    assert [(reward(each), each["synth_deploy"]["attempts"]) for each in results] == [(1, 1)] * 32
    assert (provider.answered, provider.most_at_once) == (32, 4)
    assert provider.refused > 0


@pytest.mark.on("local")
def test_calls_widen_again_when_the_limit_lifts(asking):
    with providing(at_once=2, seconds=0.05) as provider:
        ask_many(asking, provider, 16, turns=2)
        assert provider.refused > 0
        provider.at_once, provider.seconds = 100, 0.3  # Long enough to overlap on a crowded machine
        assert {reward(each) for each in ask_many(asking, provider, 16, turns=10)} == {1}
    assert provider.most_at_once > 8


@pytest.mark.on("local")
def test_refusals_that_slowing_down_does_not_stop_leave_the_calls_wide(asking):
    with providing(seconds=0.05) as provider:
        luck = random.Random(0)
        provider.fault_for = lambda _: refusal(429) if luck.random() < 0.2 else None
        ask_many(asking, provider, 16, turns=10)
        provider.most_at_once, provider.seconds = 0, 0.3
        assert {reward(each) for each in ask_many(asking, provider, 16, turns=10)} == {1}
    assert provider.most_at_once > 4


@pytest.mark.on("local")
def test_retry_after_is_kept_and_trips_no_deadline(asking, provider):
    provider.faults["hello"] = [refusal(429, retry_after=4), refusal(200, "upstream failed", code=502)]
    assert reward(ask(asking, provider, deadline=3)) == 1
    assert [later - earlier >= 4 for earlier, later in pairwise(provider.times_asked("hello"))] == [
        True,
        False,
    ]


@pytest.mark.on("local")
def test_a_provider_that_is_slow_to_fail_trips_no_time_limit(site, provider, tmp_path):
    in_a_choice = (
        200,
        {"choices": [{"finish_reason": "error", "error": {"code": 502}}]},
        {"retry-after": "0.01"},
    )
    faults = [refusal(504, retry_after=0.01)] * 6 + [in_a_choice]
    provider.fault_for = lambda _: faults and (time.sleep(0.5) or faults.pop())
    result = ask(deploy(site, tmp_path, "--timeout", 3), provider, deadline=2)
    assert (reward(result), result["synth_deploy"]["attempts"], faults) == (1, 1, [])


@pytest.mark.on("local")
def test_a_stream_that_is_left_unread_keeps_no_call_out(asking):
    with providing(at_once=1, seconds=0.05) as provider:
        results = ask_many(asking, provider, 3, client="leaving_a_stream_unread")
    assert [reward(each) for each in results] == [1] * 3


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (refusal(401, f"Incorrect API key: {SECRET}"), "key", "refused the key"),
        (refusal(429, "You exceeded your quota", code="insufficient_quota"), "balance", "no balance"),
        (refusal(400, "Your credit balance is too low"), "balance", "no balance"),
        (refusal(503, "Down for the night", retry_after=3600), "outage", "Down for the night"),
    ],
)
def test_a_fault_that_waiting_cannot_end_fails_the_rollout(asking, provider, fault, kind, words):
    provider.faults["hello"] = [fault]
    result = ask(asking, provider)
    assert (result["status"], result["synth_deploy"]["provider_fault"]) == ("failed", kind)
    assert words in result["status_detail"]
    assert SECRET not in json.dumps(result)
    assert reward(ask(asking, provider)) == 1


@pytest.mark.on("local")
@pytest.mark.parametrize("status", [400, 429, 500])
def test_an_error_that_the_prompt_caused_is_the_tasks_to_score(asking, provider, status):
    provider.faults["hello"] = [refusal(status, "Request too large: the maximum context length is 8 tokens")]
    result = ask(asking, provider)
    assert (reward(result), result["synth_deploy"]["calls"][0]["status"]) == (0, status)


@pytest.mark.on("local")
def test_a_refused_key_stops_the_trial(site, provider, tmp_path):
    provider.faults["hello"] = [refusal(401, "Incorrect API key")]
    stopped = site.run("local", copy_task("asking", tmp_path), "--base-url", provider.url, "--no-session")
    assert (stopped.returncode, "refused the key" in " ".join(stopped.stderr.split())) == (5, True)


@pytest.mark.parametrize("status", [429, 503])
def test_the_tasks_own_later_is_not_final(asking, tmp_path, status):
    rollout_id = asking.submit(busy=status, log=str(tmp_path / "log"))
    result = asking.wait(rollout_id)
    assert (reward(result), result["rollout_id"]) == (1, rollout_id)


@pytest.mark.on("local")
def test_a_long_record_is_cut_and_its_sums_are_whole(asking, provider):
    ours = ask(asking, provider, turns=40, say="x" * 100_000)["synth_deploy"]
    (usage,) = ours["model_usage"]
    assert (usage["calls"], usage["input_tokens"], usage["output_tokens"]) == (
        40,
        40 * TOKENS_IN,
        40 * TOKENS_OUT,
    )
    assert len(json.dumps(ours)) < 200_000
    assert ours["calls"][0]["messages"][0]["content"].endswith("x***")


@pytest.mark.on("local")
def test_transcripts_can_be_turned_off(site, provider, tmp_path):
    deployed = deploy(site, tmp_path, "--no-transcripts", "--env", f"OPENAI_BASE_URL={provider.url}")
    (call,) = deployed.rollout(say=(word := secrets.token_hex(4)))["synth_deploy"]["calls"]
    assert (call["input_tokens"], word in str(call), "reply" in call) == (TOKENS_IN, False, False)


@pytest.mark.on("local")
def test_a_command_is_seen_at_either_base_url(site, provider, tmp_path):
    flags = ("--command", "node task.mjs", "--no-check", "--env", f"OPENAI_BASE_URL={provider.url}")
    deployed = site.deploy(write_files(tmp_path, {"task.mjs": SERVER}), *flags)
    with providing() as named:
        for each, request in ((provider, {}), (named, {"policy": {"base_url": named.url}, "stream": True})):
            each.faults["hello"] = [refusal(429), "drop"]
            result = deployed.rollout(say="hello", **request)
            assert result["said"] == sent_directly(each, "stream" in request)
            assert [call["reply"] for call in result["synth_deploy"]["calls"]] == ["all right"]

    provider.faults["late"] = [refusal(429, retry_after=2)]
    result = deployed.rollout(say="late", deadline=1000)
    assert (reward(result), result["synth_deploy"]["attempts"] > 1) == (1, True)


@pytest.mark.on("local")
def test_a_compiled_client_stops_the_deploy_and_a_cached_answer_does_not(site, provider, tmp_path):
    keys = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "only-a-dummy")
    flags = ("--secret", "OPENAI_API_KEY", "--secret", "ANTHROPIC_API_KEY")
    cached = "dspy.LM('openai/m', api_base=URL, api_key=os.environ['OPENAI_API_KEY'])('hello')"
    task = one_call_task(tmp_path, "dspy", cached, provider)
    task.write_text(f"{task.read_text()}\n{cached}\n")  # The import fills the cache.
    deployed = site.deploy(task, *flags, env=keys)
    assert (reward(deployed.rollout()), provider.answered) == (1, 1)
    deployed.stop()

    # This client reads its key in compiled code too.
    compiled = "acreate(model='anthropic/m', max_tokens=9, messages=HELLO, api_base=URL)"
    task = one_call_task(tmp_path, "litellm", f"await litellm.anthropic.messages.{compiled}", provider)
    stopped = site.run("local", task, *flags, "--name", deployed.name, "--no-session", env=keys)
    assert (stopped.returncode, "--allow-unseen-calls" in stopped.stderr, provider.answered) == (5, True, 2)
