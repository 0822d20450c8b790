"""Asks a model through the client that the request names, and scores 0 for any error, as real tasks do."""

import asyncio
import http.client
import inspect
import json
import os
import subprocess
import sys
import urllib.request
from contextlib import suppress

from fastapi import FastAPI, HTTPException

app = FastAPI()
FAILED_IDS = {}


@app.post("/rollout")
async def rollout(request: dict):
    if status := request.get("busy"):
        return busy_at_first(request, status)
    if post := request.get("post"):
        return ordinary(**post)
    ask = globals()[f"by_{request.get('client', 'urllib')}"]
    url = request.get("policy", {}).get("base_url") or os.environ["OPENAI_BASE_URL"]
    messages = [{"role": "user", "content": request.get("say", "hello") + os.environ.get("KEY", "")}]
    body = {"model": request.get("model", "m"), "messages": messages, "stream": request.get("stream", False)}

    async def call(body):
        work = ask(url, body) if inspect.iscoroutinefunction(ask) else asyncio.to_thread(ask, url, body)
        return await asyncio.wait_for(work, request.get("deadline", 100))

    try:
        if "then" in request:
            with suppress(Exception):
                await call(body)
            body |= request["then"]
        for _ in range(request.get("turns", 1)):
            said = await call(body)
    except Exception as error:
        return {"reward": 0, "said": repr(error)}
    return {"reward": 1, "said": said}


def busy_at_first(request, status):
    """It keeps its failures by id, in a file that every slot reads."""
    with open(request["log"], "a+") as log:
        log.seek(0)
        failed = log.read().split()
        if request["rollout_id"] in failed or len(failed) < 2:
            print(request["rollout_id"], file=log)
            raise HTTPException(status, "try later")
    return {"reward": 1}


def ordinary(url, body):
    try:
        return {"reward": 1, "said": urllib.request.urlopen(url, json.dumps(body).encode()).read().decode()}
    except OSError as error:
        return {"reward": 0, "said": repr(error)}


def by_proxy(url, body):
    """It takes the provider for a proxy."""
    connection = http.client.HTTPConnection(url.split("/")[2])
    connection.request("POST", "http://models.invalid/v1/chat/completions", json.dumps(body))
    return connection.getresponse().read().decode()


def by_urllib(url, body):
    request = urllib.request.Request(f"{url}/chat/completions", json.dumps(body).encode())
    with urllib.request.urlopen(request) as response:
        return b"".join(response).decode() if body["stream"] else response.read().decode()


def by_leaving_a_stream_unread(url, body):
    request = urllib.request.Request(f"{url}/chat/completions", json.dumps(body | {"stream": True}).encode())
    with urllib.request.urlopen(request):
        return by_urllib(url, body)


def by_child(url, body):
    source = f"import sys, {__name__} as task; print(task.by_urllib({url!r}, {body!r}), end='')"
    return subprocess.check_output([sys.executable, "-c", source], text=True)


def by_child_without_variables(url, body):
    source = f"import {__name__} as task; print(task.by_urllib({url!r}, {body!r}), end='')"
    return subprocess.check_output([sys.executable, "-c", source], text=True, env={})


def by_requests(url, body):
    import requests

    with requests.post(f"{url}/chat/completions", json=body, stream=body["stream"]) as response:
        response.raise_for_status()
        return b"".join(response.iter_content(None)).decode()


def by_requests_raw(url, body):
    import requests

    with requests.post(f"{url}/chat/completions", json=body, stream=True) as response:
        return response.raw.read(decode_content=True).decode()


def by_urllib3(url, body):
    import urllib3

    response = urllib3.request(
        "POST", f"{url}/chat/completions", json=body, preload_content=not body["stream"]
    )
    return (b"".join(response.stream()) if body["stream"] else response.data).decode()


def by_httpx(url, body):
    import httpx

    with httpx.stream("POST", f"{url}/chat/completions", json=body) as response:
        return "".join(response.raise_for_status().iter_text())


async def by_aiohttp(url, body):
    import aiohttp

    async with (
        aiohttp.ClientSession(raise_for_status=True) as session,
        session.post(f"{url}/chat/completions", json=body) as response,
    ):
        return (
            b"".join([line async for line in response.content]).decode()
            if body["stream"]
            else await response.text()
        )


def _chat_text(reply, streamed):
    if streamed:
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
    return reply.choices[0].message.content


async def _chat_text_async(reply, streamed):
    return _chat_text([chunk async for chunk in reply] if streamed else reply, streamed)


def by_openai(url, body):
    import openai

    client = openai.OpenAI(base_url=url, api_key="dummy", max_retries=0)
    return _chat_text(client.chat.completions.create(**body), body["stream"])


async def by_async_openai(url, body):
    import openai

    async with openai.AsyncOpenAI(base_url=url, api_key="dummy", max_retries=0) as client:
        return await _chat_text_async(await client.chat.completions.create(**body), body["stream"])


def by_responses(url, body):
    import openai

    client = openai.OpenAI(base_url=url, api_key="dummy", max_retries=0)
    return client.responses.create(model=body["model"], input=body["messages"]).output_text


def by_groq(url, body):
    import groq

    client = groq.Groq(base_url=url, api_key="dummy", max_retries=0)
    return _chat_text(client.chat.completions.create(**body), body["stream"])


def by_anthropic(url, body):
    import anthropic

    reply = anthropic.Anthropic(base_url=url, api_key="dummy", max_retries=0).messages.create(
        max_tokens=9, **body
    )
    if body["stream"]:
        return "".join(event.delta.text for event in reply if event.type == "content_block_delta")
    return reply.content[0].text


def by_google(url, body):
    from google import genai

    with genai.Client(api_key="dummy", http_options={"base_url": url}) as client:
        asked = {"model": body["model"], "contents": body["messages"][0]["content"]}
        replies = (
            client.models.generate_content_stream(**asked)
            if body["stream"]
            else [client.models.generate_content(**asked)]
        )
        return "".join(each.text for each in replies)


async def by_litellm(url, body):
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    import litellm

    body = body | {"model": f"openai/{body['model']}"}
    reply = await litellm.acompletion(api_base=url, api_key="dummy", max_retries=0, **body)
    return await _chat_text_async(reply, body["stream"])


def by_interactions(url, body):
    from google import genai

    with genai.Client(api_key="dummy", http_options={"base_url": url}) as client:
        return client.interactions.create(
            model=body["model"], input=body["messages"][0]["content"]
        ).output_text


def by_cohere(url, body):
    import cohere

    client = cohere.ClientV2("dummy", base_url=url)
    return client.chat(model=body["model"], messages=body["messages"]).message.content[0].text


def _dspy_model(url, body):
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    import dspy

    return dspy.LM(f"openai/{body['model']}", api_base=url, api_key="dummy", cache=False, num_retries=0)


def by_dspy(url, body):
    return _dspy_model(url, body)(body["messages"][0]["content"])[0]


async def by_async_dspy(url, body):
    return (await _dspy_model(url, body).acall(body["messages"][0]["content"]))[0]
