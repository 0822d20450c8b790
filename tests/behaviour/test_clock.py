"""A task's timestamps are true, and its durations leave out our waits."""

import pytest

from tests.support.harness import write_files
from tests.support.provider import providing, refusal
from tests.support.tasks import copy_task, reward

pytestmark = [pytest.mark.loopback, pytest.mark.on("local"), pytest.mark.newest_python]
LIBRARIES = "fastapi freezegun grpcio msgspec orjson pandas pyjwt pyyaml time-machine uvloop"
THROTTLED_SECONDS = 5


@pytest.fixture(scope="module")
def timekeeping(account, tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("clock"), {"requirements.txt": LIBRARIES.replace(" ", "\n")})
    return account.deploy(copy_task("timekeeping", folder), "--no-check", "--attempts", 1)


@pytest.mark.parametrize("in_a_child", [False, True])
def test_every_use_of_the_time_around_a_throttled_call(timekeeping, in_a_child):
    with providing() as provider:
        provider.faults["slowly"].append(refusal(429, retry_after=THROTTLED_SECONDS))
        result = timekeeping.rollout(policy={"base_url": provider.url}, in_a_child=in_a_child)
    assert reward(result) == 1
    assert result["failures"] == {}, "\n".join(result["failures"].values())
    assert result["waited"] >= THROTTLED_SECONDS
