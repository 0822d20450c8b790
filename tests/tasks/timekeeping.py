"""Ways in which a task uses the time. A rollout tries them all around one model call, and reports on each.

Each use is a generator. Its first part runs before the call and the rest after it, and it fails by raising.
"""

import asyncio
import copy
import dataclasses
import datetime as dt
import json
import marshal
import os
import pickle
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
import traceback
import urllib.request
import xmlrpc.client
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from unittest import mock

import freezegun
import grpc
import jwt
import msgspec
import orjson
import pandas
import pydantic
import time_machine
import uvloop
import yaml
from fastapi import FastAPI

# Our wait is longer than this, and the task's own work is shorter.
LIMIT = 4
KEY = "a key that is long enough for HS256"
CLOCKS = {
    "time": lambda: time.time(),
    "time_ns": lambda: time.time_ns() / 1e9,
    "milliseconds": lambda: int(time.time() * 1000) / 1000,
    "rounded": lambda: round(time.time(), 3),
    "now": lambda: datetime.now().timestamp(),
    "now_in_a_zone": lambda: dt.datetime.now(UTC).astimezone().timestamp(),
    "utcnow": lambda: datetime.utcnow().replace(tzinfo=UTC).timestamp(),
}
app = FastAPI()


def system_time():
    return time.clock_gettime(time.CLOCK_REALTIME)


def is_true(seconds):
    """Whether a timestamp of this very moment has not fallen behind."""
    return abs(system_time() - float(seconds)) < 1


@app.post("/rollout")
async def rollout(request: dict):
    uses = {name: use() for name, use in globals().items() if name.startswith("use_")}
    failures = step(uses)
    began = system_time()
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "slowly"}]}).encode()
    url = f"{request['policy']['base_url']}/chat/completions"
    if request["in_a_child"]:
        call = f"import urllib.request; urllib.request.urlopen({url!r}, {body!r}).read()"
        subprocess.run([sys.executable, "-c", call], check=True, capture_output=True, timeout=LIMIT)
    else:
        urllib.request.urlopen(url, body).read()
    return {"reward": 1, "waited": system_time() - float(began), "failures": failures | step(uses)}


def step(uses):
    failures = {}
    for name, use in uses.items():
        try:
            next(use, None)
        except Exception:
            failures[name] = traceback.format_exc()
    return failures


def use_durations():
    before = {name: clock() for name, clock in CLOCKS.items()}
    started, deadline = datetime.now(), time.time() + LIMIT
    yield
    for name, clock in CLOCKS.items():
        assert 0 <= clock() - before[name] < LIMIT, name
        assert before[name] <= clock() < before[name] + LIMIT, name
    assert time.time() < deadline and deadline - time.time() > 0
    assert timedelta() < datetime.now() - started < timedelta(seconds=LIMIT)
    assert datetime.now() < started + timedelta(seconds=LIMIT)
    assert (started + timedelta(days=1)) - started == timedelta(days=1)


def use_durations_from_a_start_that_was_stored():
    class Run(pydantic.BaseModel):
        began: float
        started: datetime = pydantic.Field(default_factory=datetime.now)

    run = Run(began=json.loads(json.dumps(time.time())))
    copied = copy.deepcopy(time.time() + LIMIT)
    yield
    assert time.time() - run.began < LIMIT and time.time() < copied
    assert (datetime.now() - run.started).total_seconds() < LIMIT


def use_uvloop():
    async def start_a_process():
        return await (await asyncio.create_subprocess_exec("true")).wait()

    with closing(uvloop.new_event_loop()) as loop:
        began = loop.time()
        yield
        assert loop.time() - began < LIMIT
    policy = asyncio.get_event_loop_policy()
    uvloop.install()
    try:
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(uvloop.run, start_a_process()).result() == 0
    finally:
        asyncio.set_event_loop_policy(policy)


def use_whole_days():
    def today():
        return datetime.now().replace(hour=0, minute=0, second=0, microsecond=0)

    day, number = today(), time.time() // 86400
    yield
    assert today() >= day and (today() - day).days >= 0
    assert time.time() // 86400 - number >= 0


def use_timestamps():
    expires = system_time() + LIMIT
    yield
    for name, clock in CLOCKS.items():
        assert is_true(clock()) and is_true(f"{clock()}"), name
    assert time.time() > expires and expires - time.time() < 0
    assert is_true(datetime.fromisoformat(datetime.now().isoformat()).timestamp())
    assert repr(datetime.now()).startswith("datetime.datetime(")


def use_the_dates_of_files():
    yield
    began = time.time()
    time.sleep(0.02)
    with tempfile.NamedTemporaryFile() as file:
        assert began < os.path.getmtime(file.name) <= time.time() < os.path.getmtime(file.name) + 1


def use_tokens():
    yield
    for expiry in (
        time.time() + LIMIT,
        int(time.time()) + LIMIT,
        datetime.now(UTC) + timedelta(seconds=LIMIT),
    ):
        claims = jwt.decode(jwt.encode({"exp": expiry, "iat": int(time.time())}, KEY), KEY, ["HS256"])
        assert claims["exp"] > system_time()


def use_grpc_deadlines():
    yield
    server = grpc.server(ThreadPoolExecutor(1))
    echo = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", echo)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        assert channel.unary_unary("/Test/Echo")(b"hello", timeout=LIMIT) == b"hello"
    server.stop(0).wait()


def use_serializers():
    yield
    row = {"seconds": time.time(), "nanoseconds": time.time_ns(), "at": datetime.now(UTC)}
    same = pickle.loads(pickle.dumps(row))
    assert same == row and [*map(type, same.values())] == [float, int, datetime]
    for dump in (
        lambda value: json.dumps(value, default=str),
        lambda value: orjson.dumps(value, str),
        lambda value: pandas.DataFrame([value]).to_csv(),
        pydantic.TypeAdapter(dict).dump_json,
        lambda value: xmlrpc.client.dumps((value["seconds"], value["at"])),
        orjson.dumps,
        yaml.dump,
        yaml.safe_dump,
        msgspec.json.encode,
        msgspec.msgpack.encode,
        msgspec.json.Encoder().encode,
        msgspec.msgpack.Encoder(enc_hook=str).encode,
        lambda value: marshal.loads(marshal.dumps([value["seconds"], value["nanoseconds"]])),
    ):
        assert dump(row) == dump(same)
    assert isinstance(msgspec.json.Encoder(), msgspec.json.Encoder | None)
    with closing(sqlite3.connect(":memory:")) as database:
        stored, expected = (
            database.execute("SELECT ?, ?, ?", [*each.values()]).fetchall() for each in (row, same)
        )
    assert stored == expected


def use_models_and_tables():
    @dataclasses.dataclass
    class Event:
        at: datetime
        seconds: float

    yield
    event = pydantic.TypeAdapter(Event).validate_python(Event(datetime.now(), time.time()), strict=True)
    table = pandas.DataFrame([dataclasses.asdict(event)])
    assert [each.kind for each in table.dtypes] == ["M", "f"]
    assert (datetime.now() - table["at"]).max() < timedelta(seconds=1)
    assert abs(pandas.Timestamp.now() - datetime.now()) < timedelta(seconds=1)


def use_pickled_functions():
    yield
    functions = (time.time, time.sleep, time.monotonic, datetime.now, os.stat, signal.alarm, signal.signal)
    assert pickle.loads(pickle.dumps(functions)) == functions
    holder = type("Holder", (), {"clock": time.time, "stat": os.stat})()
    assert is_true(holder.clock()) and holder.stat(".")


def use_mocks():
    yield
    with mock.patch("time.time", return_value=5):
        assert time.time() == 5 and is_true(datetime.now().timestamp())
    with mock.patch(f"{__name__}.datetime") as fake:
        assert datetime.now() is fake.now.return_value


def use_time_travel():
    then = datetime(2001, 2, 3, tzinfo=UTC)
    yield
    with time_machine.travel(then, tick=False) as traveller:
        began = time.time()
        traveller.shift(60)
        assert (began, time.time() - began) == (then.timestamp(), 60)
        assert datetime.now(UTC) == then + timedelta(seconds=60)
    with freezegun.freeze_time(then) as frozen:
        began = time.time()
        frozen.tick(60)
        assert (began, time.time() - began) == (then.timestamp(), 60)
        assert datetime.now(UTC) == then + timedelta(seconds=60)
    assert is_true(time.time()) and is_true(datetime.now().timestamp())


def use_the_built_in_types():
    yield
    assert type(vars(datetime)["now"]) is type(vars(datetime)["fromtimestamp"])
    child = [sys.executable, "-I", "-S", "-c", "import pickle, sys; print(pickle.load(sys.stdin.buffer))"]
    assert is_true(subprocess.check_output(child, input=pickle.dumps(time.time())))
