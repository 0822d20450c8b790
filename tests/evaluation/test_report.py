"""The report, in a real browser."""

import json
import random
import shutil
from functools import partial

import pytest
from playwright.sync_api import expect, sync_playwright

from synth_deploy import Session
from synth_deploy.api.evaluation import Evaluation
from synth_deploy.report.page.diffs import differences
from synth_deploy.search.findings import Findings
from synth_deploy.search.journal import Details, Score
from tests.sessions.tasks import SEED, appending
from tests.support.harness import ROOT, eventually, write_files

HOSTILE = '</script></div><img src=x onerror="alert(1)"><!-- {{ 7 * 7 }} &amp;'
PHONE = {"width": 360, "height": 740}


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "The report's tests need chromium on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def view(browser):
    """Opens a report. It must ask for no other file, and raise no error or dialog."""
    context = browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"])
    page, troubles = context.new_page(), []
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda trouble: troubles.append(trouble))
    page.on("request", lambda request: request.is_navigation_request() or troubles.append(request.url))

    def view(path):
        page.goto(path.as_uri())
        return page

    yield view
    context.close()
    assert troubles == []


@pytest.fixture
def start_without_a_loop(machine):
    """Playwright keeps an event loop running in this thread, so sessions start by the command."""

    def start(task, *flags):
        done = machine.run("session", "create", task.url, *flags, "--optimize", "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return start


def listed(page):
    """Each row's outcome and id."""
    return list(zip(*(texts(page, f".row > summary > {part}") for part in (".badge", "code")), strict=True))


def texts(within, selector):
    return within.locator(selector).all_text_contents()


def open_row(page, row):
    found = page.locator(".row", has=page.get_by_text(row, exact=True))
    found.locator("summary").click()
    expect(found.locator(".opened")).to_be_visible()
    return found


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def with_transcripts(task):
    plain = task.result

    def result(request, number):
        asked = [
            {"role": "system", "content": request["candidate"]["system"]},
            {"role": "user", "content": f"Question {number}"},
        ]
        later = [*asked, {"role": "assistant", "content": "Go on."}, {"role": "user", "content": "Well?"}]
        call = {"model": "small", "status": 200, "input_tokens": None, "seconds": 1, "throttled_seconds": 0}
        calls = [
            call | {"messages": asked, "reply": "Go on."},
            call | {"messages": later, "reply": f"Answer{number}x {HOSTILE}"},
        ]
        return plain(request, number) | {"synth_deploy": {"calls": calls}}

    task.result = result


def test_an_evaluations_report_says_why(machine, task, view):
    mine = f"Know login. Know parcel. {HOSTILE}"
    write_files(machine.home, {"<i>.txt": mine})
    task.fails = lambda request: (
        request["task"]["task_id"] == "test:6" and HOSTILE in str(request["candidate"])
    )
    task.row = lambda task_id: {"task_id": task_id, "text": f"{task_id}{HOSTILE}" + "wide" * 99}
    with_transcripts(task)
    prompts = ("--prompt", "seed", "--prompt", "<i>.txt", "--seeds", "0-7")
    done = machine.run("eval", task.url, *prompts, "--no-worse", "--report", "a folder/r.html")
    assert done.returncode == 7, done.stderr

    page = view(machine.home / "a folder/r.html")
    assert texts(page, "h1") == ["No real difference between seed and <i>.txt"]
    assert texts(page, "#scores .figure b") == ["0.25", "0.429", "+0.14"]
    assert "the database is on fire" in texts(page, ".note")[0]
    order = {"Regressed": (0, 4), "No result": (6,), "Missed": (3, 7), "Improved": (1, 2, 5)}
    assert listed(page) == [(outcome, f"test:{row}") for outcome in order for row in order[outcome]]

    row = open_row(page, "test:4")
    assert texts(row, ".input dd")[0].startswith(f"test:4{HOSTILE}")
    before, after = row.locator(".side").all()
    rest = ["Question 4", "Go on.", "Well?", f"Answer4x {HOSTILE}"]
    assert (texts(before, ".message .text"), texts(after, ".message .text")) == ([SEED, *rest], [mine, *rest])
    assert texts(after, ".said .text") == ["The prompt lacks this rule: Know refund."]
    sent = {(paid, each["rollout_id"]) for paid, each in zip(task.paid, task.requests, strict=True)}
    assert (((mine,), "test:4"), texts(after, ".rollout-id code")[0]) in sent
    assert before.bounding_box()["y"] == after.bounding_box()["y"]
    assert "the database is on fire" in texts(open_row(page, "test:6"), ".side:last-child .said")[0]
    assert page.locator("img, i").count() == 0

    page.set_viewport_size(PHONE)
    assert fits(page) and before.bounding_box()["width"] > 280

    page.get_by_role("button", name="Improved 3").click()
    assert [row for _, row in listed(page)] == ["test:1", "test:2", "test:5"]
    page.get_by_role("searchbox").fill('ANSWER2x "{{ 7 * 7"')
    assert listed(page) == [("Improved", "test:2")]
    assert "Answer2x" in texts(open_row(page, "test:2"), "mark")
    page.get_by_role("searchbox").fill("nowhere (")
    assert (listed(page), texts(page, "#shown")) == ([], ["No row matches."])

    page.locator("#given-1").get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == mine


def test_repeats_and_several_prompts(machine, task, view):
    write_files(machine.home, {"good.txt": f"{SEED} Know login.", "bad.txt": "Know nothing."})
    task.score = lambda request, number: (len(request["candidate"]["system"]) - 40.0 * number, "")
    prompts = ("--prompt", "seed", "--prompt", "good.txt", "--prompt", "bad.txt")
    machine.run("eval", task.url, *prompts, "--seeds", "0-1", "--repeats", "2", "--report", "r.html")

    page = view(machine.home / "r.html")
    assert texts(page, "h1") == ["Against the first: 2 with no real difference"]
    assert texts(page, ".summary") == ["good.txt scores highest, and nothing cheaper is as good."]
    assert listed(page) == [("Regressed", "test:0"), ("Regressed", "test:1")]
    page.get_by_label("Which prompts").select_option(label="seed and good.txt")
    assert listed(page) == [("Improved", "test:0"), ("Improved", "test:1")]
    side = open_row(page, "test:1").locator(".side").first
    first_id = texts(side, ".rollout-id code")
    side.get_by_role("button", name="Run 2: -10").press("Enter")
    expect(side.get_by_role("button", name="Run 2: -10")).to_be_focused()
    assert texts(side, ".rollout-id code") != first_id


def test_a_sessions_report_has_its_rows_prompts_and_cost(machine, task, model, view, start_without_a_loop):
    added = f"Know login. Know parcel. {HOSTILE} Know crash."
    model.answer = appending(added)
    with_transcripts(task)
    results = start_without_a_loop(task, "--generations", "1", "--price", "gpt-4o-mini=1000,1000")
    machine.run("session", "report", results["session_id"])

    page = view(machine.home / f"{results['session_id']}.html")
    assert texts(page, "h1, .summary") == [
        "The best prompt beats the seed prompt",
        results["heldout"]["summary"],
    ]
    gain, zero = (page.locator(f"#scores .good {mark}").bounding_box() for mark in (".range", ".zero"))
    assert gain["x"] > zero["x"]
    assert texts(page, "#best ins") == [f" {added}"]
    assert texts(page, ".totals dd")[0] == f"${results['usage']['cost']['dollars']:.2f}"
    assert texts(page, "#cost td:first-child") == ["gpt-4o-mini, task", "gpt-4o-mini, proposer"]

    page.get_by_label("Which rows").select_option("Held out")
    assert [outcome for outcome, _ in listed(page)] == ["Improved"] * 9 + ["Passed"] * 3
    assert texts(open_row(page, "test:1"), ".message:nth-child(2) .text")[::2] == [SEED, f"{SEED} {added}"]

    assert texts(page, "#scores .fact") == ["12 rows", "$0.0100 a row"] * 2
    assert page.locator(".tried").count() == page.locator(".chart circle").count() == len(results["prompts"])
    page.locator("#steps summary").last.press("Enter")
    child = page.locator(".tried[open]")
    assert (texts(child, "ins"), texts(child, ".tools a")) == ([f" {added}"], ["Seed prompt"])
    assert "+0.75 over its parent on the 8 that both ran on" in texts(child, "summary .fact")
    assert len(texts(child, ".failures code")) == 6 and "lacks this rule" in texts(child, ".failures .dim")[0]
    assert child.locator(".prompt > code").bounding_box()["height"] < 30

    page.get_by_label("Which rows").select_option("Training")
    page.goto("about:blank")
    page.go_back()
    groups = {"": {"test", "train"}, "Training": {"train"}}[page.get_by_label("Which rows").input_value()]
    assert {row.partition(":")[0] for _, row in listed(page)} == groups
    page.set_viewport_size(PHONE)
    assert fits(page)


def test_reports_with_little_to_compare(machine, task, model, view, start_without_a_loop):
    model.answer = appending("Please.")
    machine.run(
        "session", "report", start_without_a_loop(task, "--generations", "1")["session_id"], "--out", "s.html"
    )
    page = view(machine.home / "s.html")
    assert texts(page, "h1, #scores .line b") == ["The search found no real gain", "Seed prompt", "0.25"]
    assert listed(page)[0] == ("Missed", "test:1")

    task.fails = lambda request: True
    assert machine.run("eval", task.url, "--seeds", "0", "--report", "e.html").returncode == 6
    page = view(machine.home / "e.html")
    assert (texts(page, "h1"), listed(page)) == (["seed has no result"], [("No result", "test:0")])


def test_of_five_thousand_rows_few_are_drawn_and_all_are_searched(tmp_path, view):
    prompt, rows = "Think hard. " * 200, [f"test:{number}" for number in range(5000)]

    def scores(wrong):
        call = {"model": "small", "status": 200, "input_tokens": None, "seconds": 1, "throttled_seconds": 0}
        call["messages"] = [{"role": "system", "content": prompt}]
        return {
            row: [
                Score(
                    float(row != wrong), details=partial(Details, {}, [call | {"reply": f"Reply to {row}."}])
                )
            ]
            for row in rows
        }

    result = {
        "model": "small",
        "candidate": {"system": prompt},
        "objectives": {},
        "verdict": "not measured",
        "revisions": [],
    }
    result |= dict.fromkeys(
        ("reward", "interval", "dollars", "seconds", "change", "change_interval", "is_best", "is_cheapest")
    )
    result |= dict.fromkeys(("rows", "failed_rows", "rollouts", "failed_rollouts", "tokens", "estimated"), 0)
    results, inputs = [result | {"prompt": name} for name in "ab"], {row: {"text": row} for row in rows}
    findings = Findings("eval_1", "big", "test", results, inputs, [scores(None), scores("test:4321")], [])
    path = Evaluation(findings).report(tmp_path / "r.html")
    assert path.stat().st_size < len(rows) * len(prompt) / 4

    page = view(path)
    assert listed(page)[0] == ("Regressed", "test:4321")
    assert texts(page, "#shown") == ["Showing 25 of 5,000"]
    page.get_by_role("button", name="Show more").press("Enter")
    assert len(set(listed(page))) == 225
    expect(page.locator(".row > summary").nth(25)).to_be_focused()
    page.get_by_role("searchbox").fill('"reply to test:4999."')
    assert listed(page) == [("Passed", "test:4999")]


def test_an_input_is_shown_whole_and_a_search_finds_only_a_rows_own_text(machine, task, view):
    chat = [
        {"role": ("user", "assistant")[n % 2], "content": f"Turn {n}. " + "Well. " * n * 4} for n in range(25)
    ]
    own = {
        "test:0": {"chat": chat, "meta": {"from": {"city": "Oslo"}}},
        "test:1": {"text": "I don\u2019t want a\nrefund"},
        "test:2": {"text": "\u0623\u0631\u064a\u062f iPhone \u062c\u062f\u064a\u062f"},
        "test:3": {"text": "Start " + "and on " * 20_000 + "end"},
    }
    task.row, task.feedback = lambda task_id: {"task_id": task_id, **own[task_id]}, False
    with_transcripts(task)
    machine.run("eval", task.url, "--seeds", "0-3", "--report", "r.html")

    page = view(machine.home / "r.html")
    shown, meta = texts(open_row(page, "test:0"), ".input dd")
    assert all(f"{each['role']}: {each['content']}" in shown for each in chat)
    assert json.loads(meta) == own["test:0"]["meta"]
    (long,) = texts(open_row(page, "test:3"), ".input dd")
    assert long.startswith("Start") and " [...] " in long and long.endswith("end")

    # In a right-to-left sentence, the first word stands at the right.
    first_and_last = """(shown) => [0, shown.textContent.length - 1].map((place) => {
        const letter = new Range();
        letter.setStart(shown.firstChild, place), letter.setEnd(shown.firstChild, place + 1);
        return letter.getBoundingClientRect().x;
    })"""
    for part in (".input dd", ".preview bdi"):
        first, last = open_row(view(machine.home / "r.html"), "test:2").locator(part).evaluate(first_and_last)
        assert first > last

    for query in ("refund", "\u201cdon't want a refund\u201d", '"don\u2019t want a refund"'):
        page.get_by_role("searchbox").fill(query)
        assert [row for _, row in listed(page)] == ["test:1"]
        assert texts(page, ".preview mark")[0].endswith("refund")


def test_a_search_passes_over_what_the_tasks_code_tells_the_model_on_every_row(machine, task, view):
    questions = ["Where is my parcel?", "I want a refund.", "The cafe\u0301 is shut."]
    call = {"model": "small", "status": 200, "input_tokens": None, "seconds": 1, "throttled_seconds": 0}
    plain, task.feedback = task.result, False

    def result(request, number):
        asked = [{"role": "user", "content": f"Labels: refund, parcel, other. Text: {questions[number]}"}]
        return plain(request, number) | {"synth_deploy": {"calls": [call | {"messages": asked}]}}

    task.result = result
    machine.run("eval", task.url, "--seeds", "0-2", "--report", "r.html")
    page = view(machine.home / "r.html")
    for query, rows in {"refund": ["test:1"], "other": [], "caf\xe9": ["test:2"]}.items():
        page.get_by_role("searchbox").fill(query)
        assert [row for _, row in listed(page)] == rows


def test_a_change_at_the_end_of_a_long_prompt_is_in_sight(machine, task, view):
    manual = "".join(f"Rule {number} holds.\n" for number in range(200))
    write_files(machine.home, {"old.txt": manual, "copy.txt": manual, "new.txt": f"{manual}Know login."})
    prompts = [f"--prompt={name}.txt" for name in ("old", "copy", "new")]
    machine.run(
        "eval", task.url, *prompts, "--seeds", "0", "--price=gpt-4o-mini=1.5,1.5", "--report", "r.html"
    )

    page = view(machine.home / "r.html")
    # The copy shares the old prompt's rollout, and each rollout has ten tokens.
    assert texts(page, ".totals dd") == ["$0.000030", "2", "0", "20"]
    assert texts(page, "#scores .fact")[-1] == "$0.000015 a row"
    page.set_viewport_size(PHONE)
    text = page.locator("#given-2 .text")
    assert text.evaluate("(text) => text.scrollHeight <= text.clientHeight")
    assert text.inner_text().endswith("Know login.") and "Rule 100" not in text.inner_text()
    assert "unchanged" in text.locator(".same").evaluate(
        "(mark) => getComputedStyle(mark, ':before').content"
    )
    page.locator("#given-2").get_by_role("checkbox").press("Space")
    assert text.inner_text() == f"{manual}Know login."


def test_figures_have_the_digits_that_tell_them_apart(machine, task, view):
    write_files(machine.home, {"mine.txt": "Mine."})
    rewards = {SEED: [1, 1], "Mine.": [0.9996, 2699]}
    task.score = lambda request, number: (rewards[request["candidate"]["system"]][number], "")
    prompts = ("--prompt", "seed", "--prompt", "mine.txt")
    done = machine.run("eval", task.url, *prompts, "--seeds", "0-1", "--report", "r.html")
    assert "1,350 (" in done.stdout and "e+0" not in done.stdout

    page = view(machine.home / "r.html")
    assert texts(page, ".row > summary .reward") == ["1", "0.9996", "1", "2,699"]
    assert texts(page, "#scores .figure b")[:2] == ["1", "1,350"]


def test_what_blocks_a_verdict_or_a_cost_is_said(machine, task, view):
    write_files(machine.home, {"mine.txt": "Know refund. Know login. Know parcel. Know crash."})
    task.splits = {"train": 8, "test": 40}
    task.score = lambda request, number: (float(number % 4 < 2 or request["candidate"]["system"] != SEED), "")
    task.fails = lambda request: (
        request["candidate"]["system"] != SEED and request["task"]["task_id"][-1] in "014"
    )
    prompts = ("--prompt", "seed", "--prompt", "mine.txt")
    machine.run("eval", task.url, *prompts, "--model", "openai/unheard-of", "--report", "r.html")
    page = view(machine.home / "r.html")
    notes = texts(page, ".note")
    assert texts(page, "h1, #scores .badge") == [
        "Failed rollouts block the verdict on mine.txt",
        "blocked by failed rollouts",
    ]
    assert notes[1].startswith("Failed rollouts block the verdict on mine.txt")
    assert "has no known price" in notes[2] and max(map(len, notes)) < 200

    capped = ("--max-cost", "0.05", "--price", "gpt-4o-mini=1000,1000")
    machine.run("eval", task.url, *capped, "--report", "capped.html")
    page = view(machine.home / "capped.html")
    assert {outcome for outcome, _ in listed(page)} == {"Missed", "Passed", "Not run"}
    assert "error" not in texts(page, ".reward")
    ran = sum(map(int, texts(page, "#outcomes :is(.missed, .passed) span")))
    assert texts(page, ".totals dd")[1:3] == [f"{ran} of 40", "0"]


def test_a_long_note_is_folded(machine, task, view):
    task.result = lambda *_: {"status": "failed", "status_detail": "Refused " + "because " * 200 + "of this."}
    with task.served_by_seed():
        machine.run("eval", task.url, "--seeds", "0", "--report", "r.html")
    note = view(machine.home / "r.html").locator("details.note")
    assert len(note.inner_text()) < 300 and "characters ...]" in note.inner_text()
    note.locator("summary").press("Enter")
    assert "because " * 50 in note.inner_text()


@pytest.mark.parametrize("stop", ["status", "pause", "cancel"])
def test_an_unfinished_sessions_report_compares_prompts_on_the_same_rows(machine, task, view, stop):
    task.splits, task.hold_after = {"train": 200, "test": 5}, 64 + 2 * 16
    task.row = lambda task_id: {"task_id": task_id, "text": f"Ticket {task_id.replace(':', 'x')}"}
    session = Session(machine.run("session", "create", task.url).stdout.strip())
    session.resume()
    eventually(lambda: len(task.requests) > task.hold_after)
    getattr(session, stop)()

    page = view(session.report(machine.home / "r.html"))
    assert texts(page, "h1") == [f"The session is {session.status()['status']}"]
    assert texts(page, "#scores .fact") == ["16 rows", "16 rows"]
    page.set_viewport_size(PHONE)
    assert page.locator(".row > summary > code").first.evaluate("(id) => id.scrollWidth <= id.clientWidth")
    if stop == "status":  # It is still running.
        session.cancel()


def test_on_a_phone_each_of_many_prompts_opens_at_a_tap(machine, task, model, browser, start_without_a_loop):
    model.answer = lambda question: appending(f"Note {len(model.questions)}.")(question)
    results = start_without_a_loop(task, "--generations", "2", "--population", "12", "--seeds", "0-1")
    path = Session(results["session_id"]).report(machine.home / "r.html")
    with browser.new_context(viewport=PHONE, has_touch=True) as context:
        (page := context.new_page()).goto(path.as_uri())
        page.locator("#others > summary").tap()
        tapped = set()
        for prompt in results["prompts"][1::5]:
            page.locator(f"#{prompt['candidate_id']} > summary").tap()
            tapped.add(prompt["candidate_id"])
            assert set(texts(page, ".tried[open] .prompt > code")) == tapped
        assert fits(page)


def test_the_report_of_a_deployments_session(site, model, view):
    site.env |= model.env
    flags = ("--secret", "OPENAI_API_KEY", "--base-url", model.url, "--generations", "1", "--seeds", "0-7")
    deployed = site.deploy(ROOT / "tests/tasks/tickets/task.py", *flags, session=True)
    session_id = deployed.info["session"]["session_id"]
    assert site.run("session", "resume", session_id, "--watch").returncode == 0
    assert site.run("session", "report", session_id, "--out", "r.html").returncode == 0

    page = view(site.home / "r.html")
    assert texts(page, "h1") == ["The best prompt beats the seed prompt"]
    assert f"revision {deployed.info['revision']}" in texts(page, ".about .fact")
    assert texts(open_row(page, listed(page)[0][1]), ".said .text")


@pytest.mark.parametrize("place", [".", "a-file/r.html"])
def test_a_report_that_cannot_be_written_is_refused_before_anything_is_spent(machine, task, place):
    write_files(machine.home, {"a-file": ""})
    done = machine.run("eval", task.url, "--report", place)
    assert (done.returncode, "Cannot write" in done.stderr, task.requests) == (2, True, [])


def test_a_diff_holds_both_texts_whole():
    chance = random.Random(0)
    for size in [*range(12)] * 20 + [3000, 30_000]:
        old, new = ("".join(chance.choices(["a", "b ", ".", "\n", " "], k=size)) for _ in range(2))
        stretches = differences(old, new)
        assert "".join(kept + removed for kept, removed, _ in stretches) == old
        assert "".join(kept + added for kept, _, added in stretches) == new
