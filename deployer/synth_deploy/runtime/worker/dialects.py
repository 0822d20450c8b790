"""Translates between the contract's dialects, so that any client can use a task written for any of them."""

import asyncio
import itertools
import json
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self
from urllib.parse import quote

from synth_deploy.contract import routes, rows
from synth_deploy.contract.json_values import Json, is_too_deep, json_object, parse_answer, section
from synth_deploy.contract.limits import MAX_RESULT_NESTING, RefusalError
from synth_deploy.contract.model_errors import retry_after
from synth_deploy.contract.rollouts import OPEN_STATUSES
from synth_deploy.contract.routes import RolloutRoutes
from synth_deploy.runtime.messages import Request, Response
from synth_deploy.runtime.worker.run import AttemptError, BusyError

_MOST_SPLITS = 5

Send = Callable[[Request], Awaitable[Response]]
# What only the process that holds a rollout could do, and so a deployment cannot.
_UNSUPPORTED: Json = {
    "checkpoint_support": False,
    "pause_support": False,
    "resume_support": False,
    "supports_branching": False,
    "true_environment_snapshot": False,
    "checkpoint_semantics": "none",
    "restore_semantics": "",
    "resume_semantics": "unsupported",
}
_UNSUPPORTED_IN_SECTIONS: dict[str, Json] = {
    "protocol_fidelity": dict.fromkeys(("checkpointable", "restorable", "forkable"), "unsupported"),
    "route_hints": {"pause_routes": [], "checkpoint_routes": [], "resume_routes": []},
}


@dataclass(frozen=True)
class Dialect:
    """The routes and rows that one task has. Its methods raise `RefusalError` where no retry can help."""

    metadata: Json
    own_routes: dict[str, str]
    """The task's path for each of ours."""
    taskset: Json | None
    dataset: Json | None
    rollout_routes: RolloutRoutes

    @classmethod
    async def discover(cls, send: Send, rollout_routes: RolloutRoutes | None) -> Self:
        """Ask a task for its metadata, routes and splits."""
        metadata = await _optional(send, "/metadata") or await _optional(send, "/info") or {}
        contract = _gepa_contract(metadata)
        own = {ours: str(contract.get(name) or ours) for name, ours in routes.ADVERTISED.items()}
        if own["/rollout"] in routes.SUBMIT:
            own["/rollout"] = await _submit_route(send, routes.SUBMIT, otherwise=own["/rollout"])
        if rollout_routes is None:
            rollout_routes = await _documented_rollout_routes(send)
        taskset, dataset = await _optional(send, own["/taskset"]), await _optional(send, own["/dataset"])
        return cls(metadata, own, taskset, dataset, rollout_routes)

    async def answer(self, send: Send, request: Request, default_mode: str) -> Response:
        """Answer a request that is not a rollout, supplying the routes that the task's dialect lacks."""
        match request.method, routes.ALIASES.get(request.path, request.path):
            case "GET", "/metadata":
                return Response.of(self._advertised(default_mode))
            case "GET", "/taskset" if self.taskset is None and self.dataset is not None:
                return Response.of(rows.as_taskset(self.dataset))
            case "GET", "/dataset" if self.dataset is None and self.taskset is not None:
                return Response.of(rows.as_dataset(self.taskset))
            case "POST", "/taskset/tasks":
                return Response.of(await self._tasks(send, _row_query(request, "task_ids")))
            case "POST", "/dataset/rows" if self.dataset is None and self.taskset is not None:
                query = _row_query(request, "seeds")
                ids = rows.ids_for_seeds(self.taskset, query["split"], seeds := query.pop("seeds"))
                found = rows.counted(await self._tasks(send, query | {"task_ids": ids}), "tasks", len(ids))
                return Response.of(
                    {"rows": [{"seed": seed, **row} for seed, row in zip(seeds, found, strict=True)]}
                )
            case "POST", "/dataset/rows":
                _row_query(request, "seeds")
        response = await send(replace(request, path=self.own_routes.get(request.path, request.path)))
        if request.path == "/task_info" and response.status in routes.NO_ROUTE and not request.query:
            return Response.of({"task": {"task_id": "task"}, "metadata": {}})
        return response

    async def rollout(self, send: Send, request: Json, sent_to: str | None) -> Json:
        """Run a rollout on the task, with its row named in both dialects, and return the result."""
        added = await self._row_fields(send, request)
        route, request = self.own_routes["/rollout"], request | {"submission_mode": "sync"}
        if sent_to and route in routes.SUBMIT:
            route = await _submit_route(send, [sent_to], otherwise=route)
        response = await send(Request.post(route, request | added))
        # A strict request model has refused before the task ran. It cannot be reading what it refuses.
        if unwelcome := added.keys() & _refused_as_extra(response):
            welcome = {name: value for name, value in added.items() if name not in unwelcome}
            response = await send(Request.post(route, request | welcome))
        result = _json(response, route)
        while result.get("status") in OPEN_STATUSES:  # Some tasks ignore the mode.
            await asyncio.sleep(0.1)
            route = f"/rollouts/{quote(str(result.get('rollout_id') or request['rollout_id']), safe='')}"
            result = _json(await send(Request("GET", route)), route)
        return result

    async def first_rows(self, send: Send, count: int) -> dict[str, Json]:
        """Return the first `count` rows of each split, by id. A split that the task refuses is skipped."""
        found: dict[str, Json] = {}
        description = self.taskset or self.dataset or {}
        for split in list(section(description, "splits"))[:_MOST_SPLITS]:
            if ids := rows.row_ids(description, split, count):
                with suppress(RefusalError):
                    reply = await self._tasks(send, {"split": split, "task_ids": ids, "filters": {}})
                    found |= zip(ids, rows.counted(reply, "tasks", len(ids)), strict=True)
        return found

    async def _tasks(self, send: Send, query: Json) -> Json:
        """Answer a `/taskset/tasks` query, from `/dataset/rows` if the task has only that."""
        if self.taskset is None and self.dataset is not None:
            return {"tasks": await self._tasks_from_dataset(send, query)}
        route = self.own_routes["/taskset/tasks"]
        reply = _json(await send(Request.post(route, query)), route)
        found = reply.get("tasks")
        # Without `split` in each row, the optimizer spends its budget and returns the seed prompt.
        for row in found if isinstance(found, list) else []:
            if isinstance(row, dict):
                row.setdefault("split", query["split"])
        return reply

    async def _tasks_from_dataset(self, send: Send, query: Json) -> list[Json]:
        """Fetch the rows for ids such as `train:3` from `/dataset/rows`, as taskset rows."""
        wanted = [rows.seed_for_id(task_id) for task_id in query["task_ids"]]
        route = self.own_routes["/dataset/rows"]
        tasks = []
        for split, group in itertools.groupby(wanted, key=lambda each: each[0]):
            self._require_split(split, query["split"])
            seeds = [seed for _, seed in group]
            asked = {"split": split, "seeds": seeds, "filters": query.get("filters") or {}}
            found = rows.counted(_json(await send(Request.post(route, asked)), route), "rows", len(seeds))
            tasks += [rows.as_task(row, split, seed) for seed, row in zip(seeds, found, strict=True)]
        return tasks

    def _require_split(self, split: str, asked: str | None) -> None:
        """Refuse an id's split if the dataset lacks it, unless the client named that split itself."""
        if split != asked:
            rows.require_split(self.dataset or {}, split)

    async def _row_fields(self, send: Send, request: Json) -> Json:
        """Return the fields to add so that a request names its row in both dialects.

        A task that found no row in its own dialect would score row 0.
        """
        task = section(request, "task") or await self._task_for(send, request)
        if not task:
            return {}
        split, seed = rows.parse_id(task.get("task_id")) or (None, None)
        fields = {"seed": task.get("seed", seed), "split": task.get("split", split)}
        if self.taskset is None and self.dataset is not None and not _names_dataset_row(request):
            if split or "seed" not in task:
                # The id says how the row was fetched. The row's own `seed` may mean something else.
                split, seed = rows.seed_for_id(task.get("task_id"))
                self._require_split(split, task.get("split"))
                fields = {"seed": seed, "split": split}
            if task.keys() <= {"task_id", "split"}:
                (task,) = await self._tasks_from_dataset(
                    send, {"split": split, "task_ids": [task["task_id"]]}
                )
        fields |= {"task": task, "dataset_row": rows.as_dataset_row(task)}
        return {name: value for name, value in fields.items() if _absent(request.get(name), value)}

    async def _task_for(self, send: Send, request: Json) -> Json:
        """Return the taskset row that a request means by its `dataset_row`, row seed or `task_id`."""
        split, seed = request.get("split") or "train", request.get("seed")
        if row := section(request, "dataset_row"):
            split, seed = row.get("split", split), row.get("seed", seed)
            return {"split": split, **({} if seed is None else {"task_id": f"{split}:{seed}"}), **row}
        if seed is None and (
            named := rows.split_of(self.taskset or self.dataset or {}, request.get("task_id"))
        ):
            return await self._one_task(send, named, [request["task_id"]])
        if seed is None or (description := self.taskset or self.dataset) is None:
            return {}
        try:
            return await self._one_task(send, split, rows.ids_for_seeds(description, str(split), [seed]))
        except RefusalError:
            if self.dataset is None:
                raise
            return {}  # A task that picks rows by seed may know seeds that it does not list.

    async def _one_task(self, send: Send, split: str, ids: list[str]) -> Json:
        """Fetch a single taskset row."""
        reply = await self._tasks(send, {"split": split, "task_ids": ids, "filters": {}})
        return rows.counted(reply, "tasks", 1)[0]

    def _advertised(self, default_mode: str) -> Json:
        """Return the task's `/metadata`, with the routes and capabilities that the deployment has."""
        contract = {"version": routes.GEPA_VERSION, **_gepa_contract(self.metadata), **routes.ADVERTISED}
        ours = {"default_submission_mode": default_mode, "rollout_routes": self.rollout_routes.routes}
        advertised: Json = self.metadata | {"synth_deploy": ours}
        for name in ("capabilities", "metadata"):
            contracts = section(section(self.metadata, name), "optimizer_contracts") | {"gepa": contract}
            advertised[name] = section(self.metadata, name) | {"optimizer_contracts": contracts}
        advertised["capabilities"] = _deployed_capabilities(advertised["capabilities"])
        if "optimizer_contracts" in advertised:
            advertised["optimizer_contracts"] = advertised["metadata"]["optimizer_contracts"]
        return advertised


def _absent(given: Any, ours: Any) -> bool:
    """Whether a request lacks a field for which we have a value."""
    return ours is not None and given in (None, {}, "")


def _names_dataset_row(request: Json) -> bool:
    """Whether a request names its row by a row seed or a `dataset_row`."""
    return request.get("seed") is not None or bool(request.get("dataset_row"))


def _gepa_contract(metadata: Json) -> Json:
    """Return the `optimizer_contracts.gepa` section of `/metadata`, wherever the task puts it."""
    places = (section(metadata, "metadata"), metadata, section(metadata, "capabilities"))
    return next(
        filter(None, (section(section(place, "optimizer_contracts"), "gepa") for place in places)), {}
    )


def _row_query(request: Request, listing: str) -> Json:
    """Parse a query for rows, whose ids or row seeds are under `listing`. Refuse a malformed one."""
    query = {"split": "train", listing: []} | json_object(request.body)
    if not isinstance(query["split"], str) or not isinstance(query[listing], list):
        raise RefusalError(422, f"split must be a string, and {listing} a list.")
    return query


async def _submit_route(send: Send, wanted: Iterable[str], otherwise: str) -> str:
    """Return the first of the `wanted` routes that takes a POST. A GET's 405 shows that harmlessly."""
    for route in wanted:
        if (await send(Request("GET", route))).status == 405:
            return route
    return otherwise


async def _documented_rollout_routes(send: Send) -> RolloutRoutes:
    """Find a server's rollout routes in its `/openapi.json`, or guess the usual ones."""
    with suppress(RefusalError, AttemptError):  # Some servers answer any path with a page, or an error.
        if paths := section(await _optional(send, "/openapi.json") or {}, "paths"):
            listed = [f"{method.upper()} {path}" for path in paths for method in section(paths, path)]
            return RolloutRoutes.among(listed)
        if (await send(Request("GET", "/rollouts/none/none"))).status == 404:
            return RolloutRoutes.usual()
    return RolloutRoutes()


def _refused_as_extra(response: Response) -> set[str]:
    """Return the fields that a pydantic model refused as unexpected in a 422 response."""
    with suppress(ValueError, LookupError, TypeError):
        problems = json.loads(response.body)["detail"] if response.status == 422 else []
        return {problem["loc"][-1] for problem in problems if "extra" in problem["type"]}
    return set()


async def _optional(send: Send, route: str) -> Json | None:
    """GET a route that the task may lack. Return its JSON object, or None if it does lack it."""
    response = await send(Request("GET", route))
    return (
        None if 300 <= response.status < 500 or response.status in routes.NO_ROUTE else _json(response, route)
    )


def _json(response: Response, route: str) -> Json:
    """Return the JSON object in a task's response, or raise the error that its status calls for."""
    if response.status >= 300:
        cause = f"the task answered {route} with {response.status}: {response.body.decode(errors='replace')}"
        if response.status in (429, 503):
            wait = retry_after({name.lower(): value for name, value in response.headers}) or 0
            raise BusyError(cause, narrow=response.status == 429, back_off=True, wait=wait)
        raise AttemptError(cause) if response.status >= 500 else RefusalError(response.status, cause)
    try:
        value = parse_answer(response.body)
    except (ValueError, RecursionError) as error:
        raise RefusalError(502, f"the task's answer to {route} is not usable JSON: {error}") from None
    if not isinstance(value, dict):
        raise RefusalError(502, f"the task's answer to {route} is not a JSON object")
    if is_too_deep(value, MAX_RESULT_NESTING):
        raise RefusalError(
            502, f"the task's answer to {route} is nested over {MAX_RESULT_NESTING} levels deep"
        )
    return value


def _deployed_capabilities(capabilities: Json) -> Json:
    """Return a task's capabilities, less those that a deployment cannot offer."""
    deployed = _replaced(capabilities, _UNSUPPORTED) | {"rollout_modes": ["blocking", "async"]}
    for name in _UNSUPPORTED_IN_SECTIONS.keys() & capabilities.keys():
        deployed[name] = _replaced(section(capabilities, name), _UNSUPPORTED_IN_SECTIONS[name])
    if isinstance(profiles := capabilities.get("profiles"), list):
        deployed["profiles"] = [each for each in profiles if "checkpointable" not in str(each)]
    return deployed


def _replaced(values: Json, others: Json) -> Json:
    """Return `values`, with the value from `others` wherever both have a name."""
    return {name: others.get(name, value) for name, value in values.items()}
