"""One revision's task, as a worker uses it: rollouts, other calls and the check's inspection."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from synth_deploy.contract.json_values import Json, section
from synth_deploy.contract.limits import CALL_SECONDS, RefusalError
from synth_deploy.contract.masking import PSEUDONYM, Mask, Pseudonyms
from synth_deploy.contract.rollouts import DETAIL_CHARACTERS, model_endpoints, policy_in
from synth_deploy.contract.routes import DESCRIBED, PREPARE, ROWS
from synth_deploy.runtime.deployment import ARGUMENT_PREFIX, INSPECTION_ROUTE
from synth_deploy.runtime.messages import Request, Response
from synth_deploy.runtime.rollouts.answers import AnswerStore
from synth_deploy.runtime.rollouts.outcomes import Outcome
from synth_deploy.runtime.rollouts.records import Job
from synth_deploy.runtime.slot.model_names import host_of
from synth_deploy.runtime.worker.dialects import Dialect, Send
from synth_deploy.runtime.worker.inspection import BadAnswerError, descriptions, field_digests, trial_request
from synth_deploy.runtime.worker.models.calls import ModelCalls
from synth_deploy.runtime.worker.models.unseen import UnseenCalls
from synth_deploy.runtime.worker.own_routes import RouteRecorder
from synth_deploy.runtime.worker.pool import Pool
from synth_deploy.runtime.worker.processes import Log, Slot
from synth_deploy.runtime.worker.run import AttemptError, BusyError, FinalError, Run, VoidError
from synth_deploy.runtime.worker.supervisor import Machine, Supervisor
from synth_deploy.runtime.worker.workspace import Workspace

CALLS_AT_ONCE = 8
COMPARED_ROWS = 20


class Task:
    """One revision's slots and supervisor. Everything that it returns or logs has its secrets hidden."""

    def __init__(
        self, workspace: Workspace, machine: Machine, answers: AnswerStore, revision: str, log: Log
    ) -> None:
        def masked_log(line: str) -> None:
            log(self._mask(line))

        secrets, spec = workspace.source.secrets, workspace.source.spec
        self._mask = Mask(secrets.values())
        # A script's feedback is what its prompts are written from. An argument such as `billing` stays in it.
        plain = {
            name for name in spec.doubtful_secrets if spec.is_script and name.startswith(ARGUMENT_PREFIX)
        }
        self._result_mask = Mask(
            (secrets[name] for name in secrets.keys() - plain), map(secrets.__getitem__, plain)
        )
        self._pseudonyms = Pseudonyms(secrets, spec.doubtful_secrets)
        self._workspace, self._source = workspace, workspace.source
        self._models = ModelCalls(self._result_mask, workspace.source.spec.transcripts)
        self.supervisor = Supervisor(workspace, machine, self._models, masked_log)
        self.pool = Pool(workspace, self.supervisor, revision, masked_log)
        self._recorder = RouteRecorder(answers, self._mask)
        self._dialect: Dialect | None = None
        self._rows_shown_to: object = None
        self._calls = asyncio.Semaphore(CALLS_AT_ONCE)

    async def rollout(self, run: Run, job: Job, body: bytes, deadline: float) -> Outcome:
        """Run one attempt and return its outcome. Raise `AttemptError` where another might do better."""
        # A task may keep what became of each id, and would then answer with the last attempt's failure.
        own_id = job.rollout_id if run.attempt == 1 else f"{job.rollout_id}-try{run.attempt}"
        request = json.loads(body) | {"rollout_id": own_id}
        measures: Json = {"unseen_calls": True} if self._source.spec.allow_unseen_calls else {}
        run.model_host = host_of(str(section(request, "policy").get("base_url", "")))
        unseen = UnseenCalls(self._workspace, self._models, run)
        try:
            if job.trial:
                measures["inspection"] = found = await self._inspect(job.rollout_id)
                request = await trial_request(self.call, found["answers"], request["policy"])
                request["rollout_id"] = own_id
            async with self._slot(run, job.timeout) as (slot, dialect, send):
                if time.time() + job.timeout > deadline:
                    raise VoidError("its worker had too little time left")
                before = await slot.usage() if job.trial else None
                async with unseen.looking(slot.pid):
                    result = await self._recorder.rollout(slot, dialect, send, job, request)
                measures |= {"usage": await self._measure(slot, before)} if before else {}
            await unseen.require_none(slot.pid)
        except BadAnswerError as error:
            return replace(Outcome.failed(str(error)), measures={"bad_answer": error.report})
        except FinalError as error:
            facts = {"provider_fault": error.provider_fault, "error": error.error}
            fault = {name: value for name, value in facts.items() if value}
            return replace(Outcome.failed(self.describe(error)), measures=fault)
        except RefusalError as refusal:
            return Outcome.failed(self.describe(refusal))
        except TimeoutError:
            return Outcome.failed(
                f"The rollout timed out after {job.timeout:g} s. Raise --timeout to allow more."
            )
        if job.trial:
            found |= self._observed()
        # A script's proposal is a prompt, so it is treated like the seed prompt.
        is_a_prompt = self._source.spec.is_script and "proposal" in request
        mask = self._pseudonyms if is_a_prompt else self._result_mask
        return replace(Outcome.of(result).masked(mask), measures=measures)

    async def call(self, request: Request) -> Response:
        """Have the task answer a request that is not a rollout. A failure becomes an error response."""
        try:
            if request.path == INSPECTION_ROUTE:
                return Response.of({"inspection": await self._inspect(object())})
            return await asyncio.to_thread(self._without_secrets, await self._forward(request), request.path)
        except BadAnswerError as error:
            return Response.of({"bad_answer": error.report})
        except RefusalError as refusal:
            return Response.error(refusal.status, self.describe(refusal))
        except TimeoutError:
            return Response.error(504, f"The task did not answer within {CALL_SECONDS} s.")
        except AttemptError as error:
            # Only a GET is safe to send twice. For any other, the client's next try will work.
            if await self.pool.allow_write(error) and request.method == "GET":
                return await self.call(request)
            coded = {"error": error.error} if isinstance(error, FinalError) and error.error else {}
            return Response.of(
                {"detail": self.describe(error), **coded}, 503 if isinstance(error, BusyError) else 500
            )

    async def close(self) -> None:
        self.supervisor.close()
        await self.pool.close()

    def describe(self, error: Exception) -> str:
        """Return an error's text with secrets hidden, cut in the middle if it is long."""
        text, half = self._mask(str(error)), DETAIL_CHARACTERS // 2 - 100
        return text if len(text) <= 2 * half else f"{text[:half]}\n[...]\n{text[-half:]}"

    @asynccontextmanager
    async def _slot(self, run: Run, seconds: float) -> AsyncIterator[tuple[Slot, Dialect, Send]]:
        """Borrow a slot with a time limit. Yield it, the task's dialect, and a function that sends to it."""

        async def send(request: Request) -> Response:
            request = replace(request, body=self._pseudonyms.restore(request.body))
            self._require_the_keys_host(request.body)
            return await slot.request(request, has_lock=self.supervisor.lock.held_by(run) is not None)

        async with self.pool.slot(run) as slot, run.time_limit(seconds):
            self._dialect = self._dialect or await Dialect.discover(send, slot.fork_server.rollout_routes)
            yield slot, self._dialect, send

    def _require_the_keys_host(self, body: bytes) -> None:
        """Refuse a request whose `policy` would have the task send its model key to another host."""
        if not (allowed := self._source.spec.key_hosts):
            return
        for host in set(map(host_of, model_endpoints(policy_in(body)))).difference(allowed):
            raise RefusalError(
                403,
                f"The task's model key was deployed for {allowed[0]}, so it is not sent to {host}. "
                "Deploy the task with that --base-url and its key.",
            )

    async def _forward(self, request: Request) -> Response:
        """Send a request to a slot, translating it into the task's dialect."""
        async with self._calls, self._slot(Run(), CALL_SECONDS) as (slot, dialect, send):
            if f"{request.method} {request.path}" == PREPARE and PREPARE in dialect.rollout_routes:
                return await self._recorder.prepare(slot, dialect, send, request)
            return await dialect.answer(send, request, slot.fork_server.default_mode)

    def _without_secrets(self, answer: Response, path: str) -> Response:
        """Hide the secrets in an answer: masked in an error, and under pseudonyms in a success."""
        headers = [(name, self._pseudonyms(value)) for name, value in answer.headers]
        if answer.status >= 400:
            return Response(answer.status, headers, self._mask.body(answer.body))
        body = self._pseudonyms.hide(answer.body, keep_names=path in (*DESCRIBED, *ROWS))
        return Response(answer.status, headers, body)

    async def _inspect(self, asker: object) -> Json:
        """Report to a revision's check the task's descriptions, and digests of its first rows.

        Each `asker` gets the rows of a fresh import, so that the check can compare those of two imports.
        """
        if self._rows_shown_to not in (None, asker):
            await self.pool.restart()
        answers = await descriptions(self.call)
        rows, again = await self._rows(), await self._rows()
        self._rows_shown_to = asker if rows else None
        shown = self._pseudonyms.hide(json.dumps({"tasks": [*rows.values()]}).encode(), keep_names=True)
        return {
            "answers": answers,
            # A field that one process gives differently each time, such as a time, is no part of the row.
            "rows": dict(field_digests(rows).items() & field_digests(again).items()),
            "secrets": sorted(set(PSEUDONYM.findall(json.dumps(answers) + shown.decode()))),
            **self._observed(),
        }

    async def _rows(self) -> dict[str, Json]:
        """Return the task's first rows, by id."""
        async with self._slot(Run(), CALL_SECONDS) as (_, dialect, send):
            return await dialect.first_rows(send, COMPARED_ROWS)

    def _observed(self) -> Json:
        """Return the variables that the task missed, why it may run one at a time, and its start's calls."""
        return {
            "missing_variables": sorted(self.supervisor.missing_variables),
            "one_at_a_time": self.supervisor.one_at_a_time,
            "calls_at_start": dict(self._models.outside_rollouts),
        }

    async def _measure(self, slot: Slot, before: Json) -> Json:
        """Return the CPU time, memory and time with the lock that the trial took, to size the workers by."""
        usage, holding = await slot.usage(), self.supervisor.lock.held_by(slot.run)
        usage["cpu_seconds"] -= before["cpu_seconds"]
        usage["seconds"] = max(usage.pop("uncrowded_clock") - before["uncrowded_clock"] - slot.run.waited, 0)
        if holding:
            usage["lock_reason"] = self._mask(holding.reason)
            usage["lock_share"] = (time.monotonic() - holding.since) / (time.monotonic() - slot.run.began_at)
        return usage
