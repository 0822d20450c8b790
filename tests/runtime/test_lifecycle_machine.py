"""The lifecycle's promises, under interleavings and store faults that Hypothesis picks.

Gateways and workers are coroutines that stop at every store call. A rule lets one of them go on, makes its
call fail before or after taking effect, or kills it there.
"""

import asyncio
from contextvars import ContextVar
from dataclasses import dataclass, field

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from synth_deploy.runtime.backend import Timing
from synth_deploy.runtime.deployment import Revision, TaskSpec
from synth_deploy.runtime.rollouts.lifecycle import JOB_READS, Claim, Lifecycle
from synth_deploy.runtime.rollouts.outcomes import Outcome
from synth_deploy.runtime.rollouts.records import Attempt, End, Job, Records

TIMING = Timing()
REVISION = Revision("rev", TaskSpec(), attempts=2)
picks = st.integers(0, 7)
caller = ContextVar("the gateway or worker, which may have several calls under way")


class HastyLoop(asyncio.SelectorEventLoop):
    def call_later(self, delay, callback, *args, context=None):
        return super().call_later(0, callback, *args, context=context)


class SteppedStore:
    def __init__(self):
        self.entries, self.stopped, self.stepping = {}, [], True

    async def _call(self, effect):
        fate = "works"
        if self.stepping:
            self.stopped.append((turn := asyncio.get_running_loop().create_future(), caller.get()))
            fate = await turn
        if fate == "fails":
            raise ConnectionError
        result = effect()
        if fate == "loses its reply":
            raise ConnectionError
        return result

    async def get(self, key):
        return await self._call(lambda: self.entries.get(key))

    async def put(self, key, value):
        await self._call(lambda: self.entries.__setitem__(key, value))

    async def create(self, key, value):
        def effect():
            absent = key not in self.entries
            self.entries.setdefault(key, value)
            return absent

        return await self._call(effect)


@dataclass
class Run:
    """One start of the task."""

    rollout_id: str
    number: int
    lease_until: float


@dataclass
class World:
    now: float = 1000
    queue: list = field(default_factory=list)
    accepted: dict = field(default_factory=dict)
    ends: dict = field(default_factory=dict)
    runs: list = field(default_factory=list)
    busy: list = field(default_factory=list)


class LifecycleMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.loop, self.store, self.world, self.actors = HastyLoop(), SteppedStore(), World(), []
        self.lifecycle = Lifecycle(Records(self.store, patience=3600), TIMING, clock=lambda: self.world.now)

    def settle(self):
        async def idle():
            for _ in range(6):
                await asyncio.sleep(0)

        self.loop.run_until_complete(idle())
        for actor in self.actors:
            if actor.done() and not actor.cancelled():
                actor.result()

    def start(self, actor):
        async def act():
            caller.set(asyncio.current_task())
            await actor

        self.actors.append(self.loop.create_task(act()))
        self.settle()

    async def enqueue(self, job):
        self.world.queue.append(job.ticket)

    async def submitting(self, rollout_id, reward, is_awaited):
        started = self.world.now
        rollout = await self.lifecycle.submit(
            rollout_id, b"%d" % reward, str(reward), REVISION, self.enqueue, is_awaited=is_awaited
        )
        name = rollout.rollout_id
        for other, (other_id, other_reward) in self.world.accepted.items():
            if (other_id, other_reward) == (rollout_id, reward) and other != name:
                ends = [self.end(each) for each in (other, name)]
                assert any(
                    end and (not end.has_result or self.world.now - end.ended_at > 150) for end in ends
                ), f"a resend at {started} did not join"
        assert self.world.accepted.setdefault(name, (rollout_id, reward)) == (rollout_id, reward)

    async def working(self, ticket, behaviour):
        had_ended = self.end(rollout_id := ticket.rollout_id)
        claim = await self.lifecycle.claim(ticket, is_alone=True)
        if not isinstance(claim, Claim):
            return
        assert not had_ended, "it ran after its end"
        assert claim.job.encode() == self.store.entries[Job.PREFIX + rollout_id], "its job does not stand"
        if end := self.end(rollout_id):  # A terminate may cross the first claim, and the worker then stops.
            assert (end.status, claim.attempt.number) == ("terminated", 1)
        earlier = [run for run in self.world.runs if run.rollout_id == rollout_id]
        assert claim.attempt.number not in [run.number for run in earlier]
        for run in earlier:
            assert run.number > claim.attempt.number or run.lease_until <= self.world.now, (
                "two held it at once"
            )
        self.world.runs.append(run := Run(rollout_id, claim.attempt.number, claim.attempt.until))
        if self.store.stepping:
            self.world.busy.append(done := asyncio.Event())
            await done.wait()
        if behaviour == "returns":
            await self.lifecycle.heartbeat(claim)
            await self.lifecycle.finish(claim.job, Outcome.of({"reward": int(claim.job.body)}), claim.attempt)
        else:
            run.lease_until = 0
            await (
                self.lifecycle.fail(claim, "it raised")
                if behaviour == "raises"
                else self.lifecycle.give_back(claim)
            )

    def end(self, rollout_id):
        content = self.store.entries.get(End.PREFIX + rollout_id)
        return content and End.decode(content)

    def known(self, pick):
        return sorted(self.world.accepted)[pick % len(self.world.accepted)]

    @rule(rollout_id=st.sampled_from("ab"), reward=st.integers(1, 2), is_awaited=st.booleans())
    def submit(self, rollout_id, reward, is_awaited=False):
        self.start(self.submitting(rollout_id, reward, is_awaited))

    @precondition(lambda self: self.world.queue)
    @rule(
        pick=picks, behaviour=st.sampled_from(["returns", "raises", "is preempted"]), copies=st.integers(1, 2)
    )
    def deliver(self, pick, behaviour, copies):
        for _ in range(copies):
            self.start(self.working(self.world.queue[pick % len(self.world.queue)], behaviour))

    @precondition(lambda self: self.world.accepted)
    @rule(pick=picks, terminate=st.sampled_from([False, False, True]))
    def poll_or_terminate(self, pick, terminate):
        name = self.known(pick)
        self.start(self.lifecycle.terminate(name) if terminate else self.lifecycle.review(name, self.enqueue))

    @precondition(lambda self: self.store.stopped)
    @rule(
        steps=st.lists(
            st.tuples(
                picks,
                st.sampled_from([*["works"] * 12, "fails", "loses its reply", "loses its reply", "dies"]),
            ),
            min_size=2,
            max_size=12,
        )
    )
    def go_on(self, steps):
        for pick, fate in steps:
            if self.store.stopped:
                turn, actor = self.store.stopped.pop(pick % len(self.store.stopped))
                if fate == "dies":
                    actor.cancel()
                    self.store.stopped = [each for each in self.store.stopped if each[1] is not actor]
                else:
                    turn.set_result(fate)
                self.settle()
                self.an_end_never_changes_and_is_its_own_requests()

    @precondition(lambda self: self.store.stopped)
    @rule(pick=picks, calls=st.sampled_from([4, 6, 100]))
    def one_races_ahead(self, pick, calls):
        _, chosen = self.store.stopped[pick % len(self.store.stopped)]
        for _ in range(calls):
            if (
                place := next((n for n, each in enumerate(self.store.stopped) if each[1] is chosen), None)
            ) is None:
                return
            self.store.stopped.pop(place)[0].set_result("works")
            self.settle()

    @precondition(lambda self: self.world.busy)
    @rule(pick=picks)
    def a_task_is_done(self, pick):
        self.world.busy.pop(pick % len(self.world.busy)).set()
        self.settle()

    @rule(seconds=st.sampled_from([2, 31, 151]))
    def time_passes(self, seconds):
        self.world.now += seconds

    @invariant()
    def an_end_never_changes_and_is_its_own_requests(self):
        for name, (_, reward) in self.world.accepted.items():
            if (end := self.end(name)) or name in self.world.ends:
                assert self.world.ends.setdefault(name, end) == end
                assert end.reward == (reward if end.status == "completed" else None)

    def teardown(self):
        """Every process dies and the queue is lost. Polls alone must still bring each rollout to its end."""
        for actor in self.actors:
            actor.cancel()
        self.store.stepping = False
        try:
            self.settle()
            self.world.queue.clear()
            self.world.now += 600
            for name in self.world.accepted:
                self.loop.run_until_complete(self.lifecycle.review(name, self.enqueue))
            for ticket in self.world.queue:
                self.loop.run_until_complete(self.working(ticket, "returns"))
            assert all(map(self.end, self.world.accepted))
            self.an_end_never_changes_and_is_its_own_requests()
        finally:
            self.loop.close()


TestLifecycle = LifecycleMachine.TestCase
TestLifecycle.settings = settings(
    max_examples=500,
    stateful_step_count=50,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


def test_a_first_claim_that_is_answered_late_does_not_run_after_the_result():
    machine = LifecycleMachine()
    machine.submit("a", 1)
    machine.one_races_ahead(0, 100)
    machine.deliver(0, "returns", copies=1)
    # It reads the job, its claim takes effect, and it finds no end. It has yet to ask about its claim again.
    machine.go_on([(0, "works"), (0, "loses its reply"), (0, "works")])
    machine.time_passes(31)
    machine.store.stepping = False
    machine.deliver(0, "returns", copies=1)
    assert machine.end("a").has_result
    machine.go_on([(0, "works")])
    assert [run.number for run in machine.world.runs] == [2]
    machine.teardown()


@pytest.mark.parametrize(("reads_before_the_write", "attempt"), [(2, 1), (JOB_READS, 2)])
def test_a_ticket_that_arrives_ahead_of_its_job_costs_the_job_no_try(reads_before_the_write, attempt):
    machine = LifecycleMachine()
    machine.submit("a", 1, is_awaited=True)
    machine.deliver(0, "returns", copies=1)
    machine.one_races_ahead(
        2, 2 + reads_before_the_write
    )  # the worker, with its claim and its look for an end
    while machine.store.stopped:
        machine.one_races_ahead(0, 100)
    if not machine.world.runs:
        machine.deliver(0, "returns", copies=1)
        machine.one_races_ahead(0, 100)
    assert [run.number for run in machine.world.runs] == [attempt]
    assert not any(
        Attempt.decode(each).failures
        for key, each in machine.store.entries.items()
        if key.startswith(Attempt.PREFIX)
    )
    machine.teardown()


def test_an_awaited_rollout_starts_after_two_round_trips_to_the_store():
    machine = LifecycleMachine()

    def answer_the_calls_under_way():
        count = len(machine.store.stopped)
        machine.go_on([(0, "works")] * count)
        return count

    machine.submit("a", 1, is_awaited=True)
    assert machine.world.queue
    assert answer_the_calls_under_way() == 2  # the job, and a look for an end
    machine.deliver(0, "returns", copies=1)
    assert answer_the_calls_under_way() == 3  # the job, the claim, and a look for an end
    assert machine.world.runs and not machine.store.stopped
    machine.teardown()
