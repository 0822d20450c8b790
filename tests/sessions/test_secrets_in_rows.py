"""A secret that the task puts into its rows and its prompt reaches the task again, and nobody else."""

import json
import re

import pytest

from tests.support import model as stand_in_model
from tests.support.harness import Site, write_files

IMAGES, SIGNATURE = 'k3y/of "images"', "0f8e2a77c1d94b35aa"
ENV_FILE = f"SIGNATURE={SIGNATURE}\nTOPIC=parcels and refunds\n"
ENV_FILE += "DATASET=images_of_the_second_year\nPGPASSWORD=hunter22\n"
TASK = """
import json
import os
from pathlib import Path
from urllib.parse import quote

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse, RedirectResponse

app = FastAPI()
KEY, SIGNATURE, TOPIC = (os.environ[name] for name in ("IMAGES", "SIGNATURE", "TOPIC"))
DATASET = os.environ["DATASET"]
SEED = f"Sort {TOPIC}. Sign with {SIGNATURE}."


def row(task_id):
    image = f"http://127.0.0.1/{task_id}.png?key={quote(KEY)}"
    return {"task_id": task_id, "image": image, "by": {KEY: [KEY]}}


@app.get("/program")
def program():
    return {"seed_candidate": {"system": SEED}}


@app.get("/taskset")
def taskset():
    return {"splits": {"train": 8, "test": 6, DATASET: [f"{DATASET}/1"]}}


@app.get("/task_info")
def task_info():
    return {"name": "images", "source": f"https://images.example/?key={quote(KEY)}"}


@app.get("/settings")
def settings():
    return {"signature": SIGNATURE, "topic": TOPIC, SIGNATURE: os.environ["PGPASSWORD"]}


@app.get("/image")
def image():
    return RedirectResponse(f"http://127.0.0.1:1/?signature={SIGNATURE}")


@app.get("/settings.txt")
def settings_text():
    (path := Path(os.environ["TMPDIR"], "settings")).write_text(f"signature={SIGNATURE}")
    return FileResponse(path)


@app.get("/refusal")
def refusal():
    return Response(json.dumps({"detail": KEY}).replace("/", "\\\\/"), 400)


@app.get("/settings.bin")
def settings_file():
    return Response(b"\\xff\\x00" + SIGNATURE.encode() + b"\\xfe")


@app.post("/taskset/tasks")
def rows(request: dict):
    return {"tasks": [row(each) for each in request["task_ids"]]}


@app.post("/rollout")
def rollout(request: dict):
    prompt, task = request["candidate"]["system"], request["task"]
    whole = row(task["task_id"]).items() <= task.items() and prompt.startswith(SEED)
    feedback = "The prompt lacks this rule: Look closely."
    return {"reward": whole * (1 if "Look closely." in prompt else 0.5), "feedback": feedback}
"""


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    files = {"requirements.txt": "fastapi", "task.py": TASK, ".env": ENV_FILE}
    folder = write_files(tmp_path_factory.mktemp("images"), files)
    site = Site("local", tmp_path_factory.mktemp("home"))
    with stand_in_model.running() as proposer:
        site.env |= proposer.env | {"IMAGES": IMAGES}
        flags = ("--secret", "IMAGES", "--env-file", folder / ".env")
        deployed = site.deploy(folder / "task.py", *flags, "--concurrency", 2)
        deployed.proposer = proposer
        yield deployed
        site.clean_up()


def shows_a_secret(content):
    return b"k3y" in content or SIGNATURE.encode() in content


def test_a_session_scores_whole_rows_and_keeps_no_secret(deployed):
    site, name = deployed.site, deployed.name
    assert "hold the secret IMAGES" in " ".join(deployed.stderr.split())
    done = site.run("session", "create", name, "--on", "local", "--generations", 1, "--optimize", "--json")
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout.splitlines()[-1])
    assert (results["heldout"]["seed_reward"], results["heldout"]["best_reward"]) == (0.5, 1)

    asked = "\n".join(deployed.proposer.questions)
    assert "Sort parcels and refunds. Sign with synth-secret.SIGNATURE." in asked
    exported = site.run("rollouts", name, "export", "--on", "local").stdout
    assert "key=synth-secret.IMAGES." in exported
    assert not shows_a_secret((asked + exported + done.stdout + done.stderr).encode())
    assert site.run("session", "report", name, "--out", "report.html").returncode == 0
    assert not shows_a_secret((site.home / "report.html").read_bytes())


def test_the_spec_s_rows_come_back_whole_too(deployed):
    reply = deployed.http.post("/dataset/rows", json={"split": "test", "seeds": [1]})
    assert not shows_a_secret(reply.content)
    candidate = deployed.http.get("/program").json()["seed_candidate"]
    assert deployed.rollout(dataset_row=reply.json()["rows"][0], candidate=candidate)["reward"] == 0.5


def test_no_other_route_shows_one(deployed):
    assert "?key=synth-secret.IMAGES." in deployed.http.get("/task_info").json()["source"]
    settings = deployed.http.get("/settings").json()
    assert settings["signature"].startswith("synth-secret.SIGNATURE.")
    assert settings["topic"] == "parcels and refunds"
    assert settings[signature := settings["signature"]].startswith("synth-secret.PGPASSWORD.")
    assert deployed.http.get("/image", follow_redirects=False).headers["location"].endswith(signature)
    assert (
        deployed.http.get("/settings.txt", headers={"range": "bytes=0-15"}).text == f"signature={signature}"
    )
    assert deployed.http.get("/refusal").json() == {"detail": "***"}
    binary = deployed.http.get("/settings.bin")
    assert binary.status_code == 502 and "holds the secret SIGNATURE" in binary.text


def test_splits_and_ids_keep_their_names(deployed):
    name = "images_of_the_second_year"
    assert deployed.http.get("/taskset").json()["splits"][name] == [f"{name}/1"]


def test_a_pseudonym_of_another_value_is_never_scored(deployed):
    seed = deployed.http.get("/program").json()["seed_candidate"]["system"]
    stale = re.sub(r"[0-9a-f]{12}", "0" * 12, seed)
    result = deployed.rollout(split="train", seed=0, candidate={"system": stale})
    assert result["status"] == "failed"
    assert "a value of the secret SIGNATURE that this deployment does not have" in result["status_detail"]
