"""The real optimizer, as the URL's client."""

import pytest

from tests.support.optimizer import optimize
from tests.support.tasks import copy_task


@pytest.fixture(scope="module")
def words(account, tmp_path_factory):
    return account.deploy(copy_task("words", tmp_path_factory.mktemp("words")))


@pytest.mark.parametrize(
    "mode",  # tests/cli/test_run.py has async on local.
    [
        pytest.param("async", marks=pytest.mark.on("lambda", "modal")),
        pytest.param("sync", marks=pytest.mark.on("local")),
    ],
)
def test_gepa_raises_the_reward_of_a_stock_container(words, tmp_path, mode):
    best = optimize(words.url, words.token, tmp_path, rows=4, workers=4, mode=mode)
    assert set(best["payload"]["system"].split()) >= {"north", "east", "south", "west"}
    assert (best["train_reward"], best["heldout_reward"]) == (1, 1)
