"""`--from`, the cost of a session, and a pause that the model provider causes."""

import json

from synth_deploy import Deployment, Session
from tests.support.harness import ROOT, write_files

STARTER = ROOT / "templates" / "starter" / "task.py"


def optimize(machine, *args):
    done = machine.run("session", "create", *args, "--generations", "1", "--optimize", "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


def test_a_search_starts_from_a_file(machine, task):
    write_files(machine.home, {"mine.txt": "Know refund. Know login."})
    results, _ = optimize(machine, task.url, "--from", "mine.txt")
    assert results["seed_prompt"]["candidate"] == {"system": "Know refund. Know login."}
    assert results["heldout"]["seed_reward"] == 0.5

    paid = len(task.requests)
    for source, said in (("missing.txt", "cannot be read"), ("sess_nobody", "There is no session")):
        assert said in machine.run("session", "create", task.url, "--from", source, "--optimize").stderr
    assert len(task.requests) == paid


def test_a_search_goes_on_from_a_session_without_paying_for_its_results_again(machine):
    deployed = machine.deploy(STARTER, "--no-check", session=True)
    first, _ = optimize(machine, deployed.name, "--on", "local")
    second, said = optimize(machine, deployed.name, "--on", "local", "--from", first["session_id"])
    assert second["seed_prompt"]["candidate"] == first["best_prompt"]["candidate"]
    assert "have given a verdict before" in said

    exported = machine.run("rollouts", deployed.name, "export", "--on", "local").stdout.splitlines()
    ids = [json.loads(line)["rollout_id"] for line in exported]
    # After the session's own id, a rollout's id stands for its prompt and row.
    paid = [each.partition("-")[2] for each in ids if each.startswith("sess_")]
    assert len(set(paid)) == len(paid) == first["usage"]["rollouts"] + second["usage"]["rollouts"]

    deployment = Deployment.open(deployed.name, "local")
    assert deployment.optimize().wait()["seed_prompt"]["candidate"] == first["seed_prompt"]["candidate"]
    again = deployment.optimize(start_from=Session(first["session_id"]), max_cost=1).wait()
    assert again["seed_prompt"]["candidate"] == first["best_prompt"]["candidate"]
    assert again["usage"]["proposer_calls"] > 0


def test_dollars_are_shown_by_model_with_the_proposer_apart(machine, task):
    prices = ("--price", "gpt-4o-mini=1000,1000", "--proposer-model", "openai/unheard-of")
    results, said = optimize(machine, task.url, *prices)
    assert f"${results['usage']['rollouts'] / 100:.2f} for gpt-4o-mini" in said
    lines = [line.split()[:2] for line in said.splitlines()]
    assert ["Proposer", "unknown"] in lines and ["Cost", "unknown"] in lines


def test_a_provider_without_balance_pauses_the_session(machine, task):
    plain = task.result
    fault = {"status": "failed", "status_detail": "402", "synth_deploy": {"provider_fault": "balance"}}
    task.result = lambda *args: plain(*args) | fault
    stopped = machine.run("session", "create", task.url, "--optimize", "--json")
    session = Session(json.loads(stopped.stdout.splitlines()[0])["session_id"])
    assert (stopped.returncode, session.status()["status"]) == (6, "paused")
    assert "no balance" in stopped.stderr and "session resume" in stopped.stderr

    task.result = plain
    session.resume()
    assert session.wait()["heldout"]["seed_reward"] == 0.25
