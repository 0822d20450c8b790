"""Fills a deployment's store with copies of a real rollout, since running so many would take minutes.

Usage: python filling.py NAME PLATFORM ROLLOUT FIRST LAST

It also leaves the job `tallying`, which a poll has a worker run, and after which that worker tallies.
"""

import asyncio
import random
import sys
import time
from dataclasses import replace

from synth_deploy import Deployment
from synth_deploy.runtime.rollouts.records import End, Job
from synth_deploy.runtime.rollouts.tally import note_end
from synth_deploy.runtime.store import AsyncStore, Purpose

AT_ONCE = 16


def fill(deployed, original, numbers):
    """Each copy takes `number % 100` seconds, and every tenth has failed."""
    arguments = [deployed.name, deployed.site.platform, original, str(numbers.start), str(numbers.stop)]
    done = deployed.site.run_script(__file__, *arguments, timeout=None)
    assert done.returncode == 0, done.stderr


async def copy(store, original, numbers):
    job, end = [kind.decode(await store.get(kind.PREFIX + original)) for kind in (Job, End)]
    tallying = replace(job, rollout_id="tallying", nonce="0" * 24, created_at=time.time() - 60)
    await store.create(Job.PREFIX + tallying.rollout_id, tallying.encode())

    async def as_a_gateway_and_a_worker(number):
        name, now = f"copy_{number}", time.time()
        nonce = f"{random.Random(number).getrandbits(96):024x}"
        copied = replace(job, rollout_id=name, nonce=nonce, created_at=now)
        times = {"created_at": now, "ended_at": now + number % 100, "seconds": 1}
        ended = replace(end, rollout_id=name, status="completed" if number % 10 else "failed", **times)
        await store.create(Job.PREFIX + name, copied.encode())
        await store.create(End.PREFIX + name, ended.encode())
        await note_end(store, copied)

    for start in range(0, len(numbers), AT_ONCE):
        await asyncio.gather(*map(as_a_gateway_and_a_worker, numbers[start : start + AT_ONCE]))


if __name__ == "__main__":
    name, on, original, first, last = sys.argv[1:]
    store = Deployment.open(name, on=on).platform.store(name, Purpose.ROLLOUTS)
    asyncio.run(copy(AsyncStore(store), original, range(int(first), int(last))))
