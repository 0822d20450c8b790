"""The client of the container contract, for either dialect of rows, and the HTTP helpers it rests on."""

import ipaddress
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from http.cookiejar import CookieJar
from typing import Any, Self
from urllib.parse import quote

import httpx

from synth_deploy.common.errors import SynthDeployError
from synth_deploy.common.retries import Tries
from synth_deploy.contract import rows
from synth_deploy.contract.json_values import Json, answered_object
from synth_deploy.contract.limits import CALL_SECONDS, RefusalError
from synth_deploy.contract.masking import masked
from synth_deploy.contract.rollouts import DETAIL_CHARACTERS, OPEN_STATUSES, task_name
from synth_deploy.contract.routes import NO_ROUTE

# These say that the task never saw the request. Modal answers 408 when a request's body is late.
_NOT_DELIVERED = (408, 429, 503)
_MAYBE_DELIVERED = (502, 504)
_ROWS_PER_CALL = 100
_CONNECT_SECONDS = 30
# When nobody listens on this machine, nobody is about to.
_LOOPBACK_PATIENCE_SECONDS = 2


class TaskError(SynthDeployError):
    """The task does not do what the contract asks. `detail` holds what it said."""


class UnreachableError(TaskError):
    """The task was busy or out of reach for as long as we could wait."""


class NoReplyError(UnreachableError):
    """A request that is sent only once got no reply. It may have arrived."""


def is_busy(answer: httpx.Response) -> bool:
    """Whether an answer's status means that the task is busy or out of reach, so a retry may work."""
    return answer.status_code in _NOT_DELIVERED + _MAYBE_DELIVERED


def rollout_route(rollout_id: str) -> str:
    return f"/rollouts/{quote(rollout_id, safe='')}"


class TaskClient:
    """Calls a task over HTTP. Threads may share it. Every failure is a `TaskError` with no key in it."""

    def __init__(
        self,
        url: str,
        token: str | None = None,
        *,
        patience: float = 0,
        timeout: float = CALL_SECONDS,
        headers: Mapping[str, str] = {},
        ask_again: Callable[[httpx.Response], bool] = is_busy,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        """A call is retried for `patience` seconds while the task is out of reach or `ask_again` is true."""
        self.url = url
        self._patience = patience
        self._timeout = timeout
        self._ask_again = ask_again
        self._new_client = partial(
            _client_factory(url, token, headers), cookies=CookieJar(), transport=transport
        )
        # A client for each request under way: httpx walks all of a client's connections for every request.
        self._idle_clients = [self._new_client()]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._idle_clients:
            self._idle_clients.pop().close()

    @contextmanager
    def _borrow_client(self) -> Iterator[httpx.Client]:
        """Lend an HTTP client that no other thread is using."""
        try:
            http = self._idle_clients.pop()
        except IndexError:
            http = self._new_client()
        try:
            yield http
        finally:
            self._idle_clients.append(http)

    def send(
        self,
        route: str,
        body: Json | None = None,
        *,
        once: bool = False,
        timeout: float | None = None,
        follow_redirects: bool = True,
    ) -> httpx.Response:
        """Send a GET, or a POST if there is a body. With `once`, never resend what may have arrived."""
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        seconds = timeout or self._timeout
        limit = httpx.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS))
        for _ in (tries := Tries(self._patience)):
            try:
                with self._borrow_client() as http:
                    answer = http.request(
                        method, route, content=content, timeout=limit, follow_redirects=follow_redirects
                    )
                # httpx's stream refers back to the response, so each body would wait for the cycle collector.
                answer.stream = httpx.ByteStream(b"")
            except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                problem = str(error)
                if is_loopback(self.url) and tries.elapsed > _LOOPBACK_PATIENCE_SECONDS:
                    break
            except httpx.HTTPError as error:
                late = isinstance(error, httpx.TimeoutException)
                problem = f"no answer within {seconds:g} s" if late else f"{type(error).__name__}: {error}"
                if once:
                    raise NoReplyError(f"{method} {route} got no reply.", detail=masked(problem)) from None
            else:
                if not self._ask_again(answer) or (once and answer.status_code in _MAYBE_DELIVERED):
                    return answer
                problem = f"{answer.status_code}: {complaint(answer.text)}"
        raise UnreachableError(f"The task at {masked(self.url)} cannot be reached.", detail=masked(problem))

    def read(self, route: str, body: Json | None = None) -> Json:
        """Send a request and return the JSON object in its answer."""
        return self.json(self.send(route, body), route)

    def json(self, answer: httpx.Response, route: str) -> Json:
        """Return the JSON object in a successful answer. NaN and the infinities are read as None."""
        if not answer.is_success:
            raise TaskError(
                f"The task answered {route} with {answer.status_code}.",
                detail=masked(complaint(answer.text)),
                hint="Its key was revoked, or the URL needs one." if answer.status_code == 401 else "",
            )
        if (value := answered_object(answer.content)) is None:
            raise TaskError(
                f"The task's answer to {route} is not a JSON object.", detail=masked(answer.text[:500])
            )
        return value

    def program(self) -> Json:
        return self.read("/program")

    def task_info(self) -> Json:
        """Return what the task says of itself. It need not say anything."""
        answer = self.send("/task_info")
        return self.json(answer, "/task_info") if answer.is_success else {}

    def name(self) -> str:
        """Return the task's own id."""
        return task_name(self.task_info())

    def taskset(self) -> tuple[Json, bool]:
        """Return the task's splits, and whether its rows are asked for by row seed."""
        if (answer := self.send("/taskset")).status_code not in NO_ROUTE:
            return self.json(answer, "/taskset"), False
        return self.read("/dataset"), True

    def rows(self, split: str, ids: Sequence[str], by_seed: bool = False) -> dict[str, Json]:
        """Fetch rows. Return, for each id, the fields that name its row in a rollout request."""
        found: dict[str, Json] = {}
        for start in range(0, len(ids), _ROWS_PER_CALL):
            some = list(ids[start : start + _ROWS_PER_CALL])
            found |= self._dataset_rows(split, some) if by_seed else self._tasks(split, some)
        return found

    def wait_for(self, route: str, seconds: float) -> Json | None:
        """Poll a rollout's route until the rollout ends. Return None if it is still open after `seconds`."""
        for _ in Tries(seconds, first_pause=0.005, longest_pause=0.5, growth=1.3):
            if (state := self.read(route)).get("status") not in OPEN_STATUSES:
                return state
        return None

    def terminate(self, rollout_id: str) -> httpx.Response:
        return self.send(f"{rollout_route(rollout_id)}/terminate", {}, once=True)

    def _tasks(self, split: str, ids: list[str]) -> dict[str, Json]:
        """Fetch rows from `/taskset/tasks`."""
        found = self._listed("/taskset/tasks", "tasks", {"split": split, "task_ids": ids}, len(ids))
        by_id = {str(row.get("task_id")): row for row in found}
        ordered = [by_id[each] for each in ids] if by_id.keys() == set(ids) else found
        return {
            task_id: {"task": {"task_id": task_id, "split": split, **row}}
            for task_id, row in zip(ids, ordered, strict=True)
        }

    def _dataset_rows(self, split: str, ids: list[str]) -> dict[str, Json]:
        """Fetch rows from `/dataset/rows`."""
        seeds = [parsed[1] for parsed in map(rows.parse_id, ids) if parsed]
        found = self._listed("/dataset/rows", "rows", {"split": split, "seeds": seeds}, len(ids))
        return {
            task_id: {
                "task": rows.as_task(row, split, seed),
                "dataset_row": row,
                "seed": seed,
                "split": split,
            }
            for task_id, seed, row in zip(ids, seeds, found, strict=True)
        }

    def _listed(self, route: str, name: str, query: Json, count: int) -> list[Json]:
        """Post a query for rows, and return the `count` rows under `name` in the answer."""
        try:
            return rows.counted(self.read(route, query | {"filters": {}}), name, count)
        except RefusalError as refusal:
            raise TaskError(str(refusal), hint=f"Return one row for each id, under `{name}`.") from None


def is_loopback(url: str) -> bool:
    """Whether a URL names this machine."""
    host = httpx.URL(url).host.rstrip(".")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified


def http_client(url: str, key: str | None = None, **options: Any) -> httpx.Client:
    """Make a JSON client for a URL, with `key` as its bearer token. On loopback it uses no proxy."""
    return _client_factory(url, key, {})(**options)


def _client_factory(url: str, key: str | None, headers: Mapping[str, str]) -> partial[httpx.Client]:
    """Return a function that makes clients for a URL. They share one set of certificates."""
    nearby, bearer = is_loopback(url), {"authorization": f"Bearer {key}"} if key else {}
    # Loading the certificates is slow, and plain HTTP on loopback needs none.
    is_plain = nearby and url.startswith("http://")
    return partial(
        httpx.Client,
        base_url=url,
        headers={"content-type": "application/json", **bearer, **headers},
        trust_env=not nearby,
        verify=False if is_plain else httpx.create_ssl_context(),  # It heeds SSL_CERT_FILE.
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
    )


def complaint(text: str) -> str:
    """Return the error message in the text of a server's answer, shortened if it is long."""
    body = answered_object(text) or {}
    said = body.get("detail") or body.get("error") or body or text
    return str(said.get("message", said) if isinstance(said, dict) else said).strip()[:DETAIL_CHARACTERS]
