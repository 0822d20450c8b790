"""Which of a deployment's revisions serves, and when an old one is dropped."""

import time

from synth_deploy.common.reporter import Reporter
from synth_deploy.common.retries import Tries
from synth_deploy.platform.base import Platform, ServedBy
from synth_deploy.runtime.deployment import DeploymentRecord, Revision
from synth_deploy.runtime.rollouts.records import End, Job
from synth_deploy.runtime.store import Purpose

KEPT_FOR_ROLLBACK = 5
# Past this many old revisions, it is worth reading the store to learn which of them still have rollouts.
CROWDED = 20


def make_current(record: DeploymentRecord, revision_id: str) -> None:
    """Point the record at this revision, and retire the one that was serving."""
    for revision in record.revisions:
        if revision.id == revision_id:
            revision.retired_at = None
        elif revision.id == record.current:
            revision.retired_at = time.time()
    record.current = revision_id


def retired(record: DeploymentRecord) -> list[Revision]:
    """The revisions that a rollback can serve again, the latest first."""
    served = [revision for revision in record.revisions if revision.retired_at and not revision.is_outdated]
    return sorted(served, key=lambda revision: revision.retired_at or 0, reverse=True)


def unneeded(platform: Platform, record: DeploymentRecord) -> set[str]:
    """The ids of the revisions that no rollback can use and that have no open rollout."""
    outdated = [each for each in record.revisions if each.is_outdated]
    old = [*retired(record)[KEPT_FOR_ROLLBACK:], *outdated]
    ids = {
        each.id
        for each in old
        if each.id != record.current and _outlived_its_rollouts(each, platform.queue_limit)
    }
    if outdated or len(old) > CROWDED:
        ids |= {each.id for each in old} - {job.revision for job in _open_jobs(platform, record.name)}
    return ids


def await_outdated_rollouts(platform: Platform, record: DeploymentRecord, reporter: Reporter) -> None:
    """Wait for the rollouts that an earlier release's workers have open, before its gateway is replaced.

    Those workers cannot read what this release stores. The wait ends early if no rollout has ended for as
    long as one can take, as when their messages are lost.
    """
    if platform.served_by(record.name) is ServedBy.NOBODY:
        return
    if not (jobs := _open_jobs(platform, record.name)):
        return
    store, keys = platform.store(record.name, Purpose.ROLLOUTS), [End.PREFIX + job.rollout_id for job in jobs]
    patience, progress_at = max(job.attempts * job.timeout for job in jobs), time.monotonic()
    with reporter.step(f"Waiting for the earlier release's open rollouts ({len(keys):,})"):
        for _ in Tries():
            still_open = [key for key, end in zip(keys, store.get_many(keys), strict=True) if end is None]
            if len(still_open) < len(keys):
                keys, progress_at = still_open, time.monotonic()
            if not keys or time.monotonic() - progress_at > patience:
                return


def _outlived_its_rollouts(revision: Revision, queue_limit: float) -> bool:
    """Whether the last rollout that the revision can have been given has had all its time."""
    longest = queue_limit + (revision.attempts + 1) * revision.timeout
    return time.time() - (revision.retired_at or revision.created_at) > longest


def _open_jobs(platform: Platform, name: str) -> list[Job]:
    """The jobs that have no end and may still be run. This reads the whole store."""
    jobs, ended = [], set()
    for key, value in platform.store(name, Purpose.ROLLOUTS).scan((Job.PREFIX, End.PREFIX)):
        if key.startswith(End.PREFIX):
            ended.add(key.removeprefix(End.PREFIX))
        else:
            jobs.append(Job.decode(value))
    oldest = time.time() - platform.queue_limit
    return [
        job
        for job in jobs
        if job.rollout_id not in ended and job.created_at + (job.attempts + 1) * job.timeout > oldest
    ]
