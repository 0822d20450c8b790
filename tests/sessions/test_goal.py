"""The user's goal, protected passages, objectives and requirements."""

import json

import httpx
import pytest

from synth_deploy import Deployment, Session, SessionError, UsageError
from tests.sessions.tasks import POLICY, SEED, PlainHandler, Task, module
from tests.support.harness import ROOT, write_files
from tests.support.model import follow_feedback, instruction_in

NOTICE = "Notice: this is no\nlegal advice."
ROWS = {"seed_rows": 12, "best_rows": 12}
PADDING = " Explain at length." * 10


class Wordy(Task):
    """A prompt that asks for long answers gets every row right, and loses all brevity."""

    def result(self, request, number):
        is_wordy = "Explain at length." in request["candidate"]["system"]
        result = super().result(request, number)
        reward = 1.0 if is_wordy else result["reward_info"]["outcome_reward"]
        return result | {
            "reward_info": {"outcome_reward": reward},
            "objective_scores": [{"objective": "brevity", "value": 0.1 if is_wordy else 0.8}],
            "usage": {"prompt_tokens": 900 if is_wordy else 100},
        }


def wordy_or_partly_right(question):
    return f"```\n{SEED}{PADDING if 'Work out why' in question else ' Know login. Know parcel.'}\n```"


def optimize(machine, task, *flags):
    done = machine.run("session", "create", task.url, "--generations", "1", "--optimize", "--json", *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


@pytest.mark.parametrize("algorithm", ["gepa", "mipro"])
def test_the_goal_and_the_tasks_guidance_are_in_every_question(machine, model, algorithm):
    class Described(PlainHandler):
        def do_GET(self):
            info = {
                "task": {"description": "Sorts tickets."},
                "proposal_guidance": {"constraints": ["No JSON."]},
            }
            return self.reply(200, info) if self.path == "/task_info" else super().do_GET()

    with Task().served_by_seed(Described) as task:
        optimize(machine, task, "--algorithm", algorithm, "--goal", "Be polite {always}.")
    assert len(model.questions) == 2
    for said in ("Be polite {always}.", "Sorts tickets.", "No JSON."):
        assert all(said in question for question in model.questions)


def test_the_goal_is_a_setting_a_python_keyword_and_a_field_of_the_http_api(machine, model):
    def steering(source):
        return {"goal": f"Please {source}.", "protect": [words[source]], "require": [limits[source]]}

    def assert_steered_by(source, results):
        assert results["requirements"][0]["requirement"] == limits[source]
        for said in (f"Please {source}.", f"exactly as it is: {words[source]}", limits[source]):
            assert model.questions and all(said in question for question in model.questions)
        model.questions.clear()

    words = {"the file": "support ticket", "Python": "to billing", "HTTP": "Route each"}
    limits = {"the file": "prompt_chars<=500", "Python": "prompt_chars<=600", "HTTP": "prompt_chars<=700"}
    settings = steering("the file") | {"generations": 1, "population": 1}
    lines = ["[tool.synth-deploy]", *(f"{key} = {json.dumps(value)}" for key, value in settings.items())]
    files = {"task.py": (ROOT / "templates/starter/task.py").read_text(), "pyproject.toml": "\n".join(lines)}
    task = write_files(machine.home / "project", files) / "task.py"
    deployed = machine.deploy(task, "--no-check", "--secret", "OPENAI_API_KEY", "--secret", "OPENAI_BASE_URL")

    deployment = Deployment.open(deployed.name, "local")
    assert_steered_by("the file", deployment.optimize().wait())
    assert_steered_by("Python", deployment.optimize(**steering("Python")).wait())

    fields = steering("HTTP") | {"policy": POLICY, "gepa": {"generations": 1, "population_size": 1}}
    created = httpx.post(
        f"{deployed.url}/api/v1/online/sessions",
        json={"policy_optimization": fields},
        headers={"authorization": f"Bearer {deployed.token}"},
        timeout=60,
    )
    assert_steered_by("HTTP", Session(created.json()["session_id"]).wait())


def test_every_prompt_keeps_a_protected_passage(machine, model):
    def forgetful(question):
        reply = follow_feedback(question)
        return (
            reply
            if "thrown away, because the reply left out Notice" in question
            else reply.replace(NOTICE, "")
        )

    model.answer = forgetful
    with Task(modules=[module("system", f"{NOTICE} {SEED}")]).served() as task:
        results, _ = optimize(machine, task, "--protect", NOTICE.replace("\n", "\r\n"), "--protect", "Route")
    assert all(NOTICE in text for (text,), _ in task.paid)
    assert results["heldout"]["best_reward"] == 1


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"protect": ["route the ticket"]}, "does not have the passage"),
        ({"protect": [" "]}, "protect.0"),
        ({"require": ["brevity"]}, "like 'brevity>=0.7'"),
        ({"require": ["brevity>=nan"]}, "like 'brevity>=0.7'"),
    ],
)
def test_a_goal_that_cannot_be_kept_is_refused_before_any_spending(start, task, fields, said):
    with pytest.raises(UsageError, match=said):
        start(task, **fields)
    assert not task.requests


def test_the_verdict_shows_what_a_gain_cost_and_the_front_has_the_alternative(machine, model):
    model.answer = wordy_or_partly_right
    with Wordy().served() as task:
        results, said = optimize(machine, task, "--price", "gpt-4o-mini=10,10")
    objectives = results["heldout"]["objectives"]
    assert results["heldout"]["summary"].endswith("But brevity fell from 0.8 to 0.1.")
    assert objectives["dollars"] == pytest.approx({"seed": 0.001, "best": 0.009} | ROWS)
    assert objectives["prompt_chars"] == {"seed": len(SEED), "best": len(SEED + PADDING)} | ROWS
    assert ["brevity", "0.8", "0.1", "12"] in [line.split() for line in said.splitlines()]

    (other,) = results["pareto_front"]
    assert (other["reward"], other["objectives"]["brevity"]) == (0.75, pytest.approx(0.8))
    assert other["candidate_id"] in said
    write = ("session", "results", results["session_id"], "--out", "other.txt", "--candidate")
    assert machine.run(*write, other["candidate_id"]).returncode == 0
    assert (machine.home / "other.txt").read_text().strip() == other["candidate"]["system"]
    assert other["candidate_id"] in machine.run(*write, "prompt-unknown").stderr


@pytest.mark.parametrize("requirement", ["brevity>=0.7", "dollars <= 0.002", "prompt_chars<=100"])
def test_a_requirement_comes_before_the_reward(machine, model, requirement):
    model.answer = wordy_or_partly_right
    with Wordy().served() as task:
        results, _ = optimize(machine, task, "--require", requirement, "--price", "gpt-4o-mini=10,10")
    assert results["heldout"]["best_reward"] == 0.75
    assert [each["met"] for each in results["requirements"]] == [True]
    assert all(requirement.replace(" ", "") in question for question in model.questions)


def test_a_requirement_that_no_prompt_meets_is_named(start, model):
    model.answer = wordy_or_partly_right
    with Wordy().served() as task:
        results = start(task, require=["brevity>=0.9"], gepa={"generations": 1}).wait()
    assert results["requirements"] == [
        {"requirement": "brevity>=0.9", "value": pytest.approx(0.8), "met": False}
    ]
    assert results["heldout"]["summary"].endswith("No prompt was found that meets brevity>=0.9.")


def test_a_requirement_on_an_objective_that_the_task_lacks_stops_the_session(start, model):
    with Wordy().served() as task, pytest.raises(SessionError, match="'brevit'") as raised:
        start(task, require=["brevit>=0.9"]).wait()
    assert "brevity, dollars" in raised.value.hint
    assert not model.questions


@pytest.mark.parametrize(("objective", "keeps_brevity"), [("outcome_reward", False), ("brevity", True)])
def test_a_module_is_optimized_for_the_objective_that_the_task_names(start, model, objective, keeps_brevity):
    class Named(Wordy):
        def program(self):
            return super().program() | {"target_modules": [{"module_id": "system", "objective": objective}]}

    model.answer = wordy_or_partly_right
    with Named().served() as task:
        results = start(task, gepa={"generations": 1}).wait()
    assert results["heldout"]["best_reward"] == (0.75 if keeps_brevity else 1)


def test_between_equal_rewards_the_other_objectives_decide(start, model):
    seed = " ".join([SEED, "Explain at length."])
    model.answer = lambda question: follow_feedback(question).replace(
        instruction_in(question), "Route the ticket. Know refund. Know login. Know parcel. Know crash."
    )
    with Wordy(modules=[module("system", seed)]).served() as task:
        task.score = lambda request, number: (1.0, "")
        results = start(task, gepa={"generations": 1}).wait()
    assert results["heldout"]["objectives"]["brevity"] == pytest.approx({"seed": 0.1, "best": 0.8} | ROWS)
