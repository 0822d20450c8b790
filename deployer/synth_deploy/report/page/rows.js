// Text from tasks and models enters the page only as text nodes.
const { names, labels, rows, prompts, compared, texts } = JSON.parse(document.getElementById("data").textContent);
const part = (id) => document.getElementById(id);

const FIRST_ROWS = 25;
const MORE_ROWS = 200;
const PREVIEW_CHARACTERS = 300;
const everyReward = rows.flatMap((row) => row.lines.flat().map((each) => each.reward ?? 0));
const oneIsFullMarks = everyReward.every((reward) => reward >= 0 && reward <= 1);
const rightOrWrong = everyReward.every(Number.isInteger);
// In the order that rows are listed.
const OUTCOMES = {
  regressed: "Regressed",
  failed: "No result",
  missed: rightOrWrong ? "Missed" : "Below 1",
  improved: "Improved",
  passed: rightOrWrong ? "Passed" : "Scored 1",
  plain: names.length > 1 ? "Unchanged" : "Scored",
  unrun: "Not run",
};
const view = { outcome: "", words: [], lines: names.map((_, line) => line), listed: [] };

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children.flat().filter((child) => child !== null));
  return made;
}

function button(className, pressed, onclick, ...children) {
  return Object.assign(element("button", className, ...children), { ariaPressed: pressed, onclick });
}

/** A text as the search sees it: whatever its letter case, way of storing accents, kind of quotation marks and line breaks. */
const folded = (text) => text.normalize().toLowerCase().replace(/[‘’]/g, "'").replace(/[“”„]/g, '"').replace(/\s+/g, " ");

function marked(text) {
  if (!view.words.length) return [text];
  const escaped = view.words.map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  const words = escaped.map((word) => word.replaceAll(" ", "\\s+").replaceAll("'", "['‘’]"));
  return text.normalize().split(new RegExp(`(${words.join("|")})`, "i")).map((piece, odd) => (odd % 2 ? element("mark", "", piece) : piece));
}

async function copy(clicked, text) {
  clicked.textContent = await navigator.clipboard?.writeText(text).then(() => "Copied", () => null) ?? "Not allowed here";
  setTimeout(() => (clicked.textContent = "Copy"), 1500);
}

// What became of each row

function mean(rollouts) {
  const rewards = rollouts.map((each) => each.reward).filter((reward) => reward !== null);
  return rewards.length ? rewards.reduce((sum, reward) => sum + reward) / rewards.length : null;
}

for (const row of rows) row.means = row.lines.map(mean);
const grade = (reward) => (reward === null ? "failed" : !oneIsFullMarks ? "plain" : reward < 1 ? "missed" : "passed");

const rolloutsOf = (row) => view.lines.flatMap((line) => row.lines[line]);
const hasFailure = (row) => rolloutsOf(row).some((each) => each.reward === null);

/** The row's outcome, and a number that is lowest for the row of that outcome to read first. */
function judge(row) {
  const [first, ...later] = view.lines.map((line) => row.means[line]);
  const rewards = (later.length ? later : [first]).filter((reward) => reward !== null);
  // Means of the same rewards in another order can differ in their last digits.
  const changes = first === null ? [] : rewards.map((reward) => reward - first).filter((change) => Math.abs(change) > 1e-9);
  const lowest = Math.min(...rewards);
  if (Math.min(...changes) < 0) return ["regressed", Math.min(...changes)];
  if (hasFailure(row)) return ["failed", 0];
  if (!rewards.length) return ["unrun", 0];
  return changes.length ? ["improved", -Math.max(...changes)] : [grade(lowest), lowest];
}

// The search

const messagesOf = (rollout, areReplies) =>
  rollout.calls.flatMap((call) => call[1]).filter(([role]) => (texts[role] === "assistant") === areReplies);

/** The numbers of a row's own texts: its id and input, and each rollout's id, feedback and replies. */
function ownTexts(row) {
  const pairs = [...row.input, ...rolloutsOf(row).flatMap((each) => [...each.said, ...messagesOf(each, true)])];
  return [row.id, ...rolloutsOf(row).map((each) => each.id), ...pairs.map((pair) => pair[1])];
}

/** Every text as the search sees it: whole, and without the prompts that stand in it. */
function searchedTexts() {
  const pieces = compared.flatMap((id) => prompts[id]).flatMap((text) => text.split(/\$?\{+\s*\w+\s*\}+/));
  const longestFirst = pieces.map((piece) => folded(piece).trim()).filter((piece) => piece.length > 3).sort((one, other) => other.length - one.length);
  const whole = texts.map(folded);
  return { whole, lessPrompts: whole.map((text) => longestFirst.reduce((rest, piece) => rest.replaceAll(piece, " "), text)) };
}

let searched;

/** A test of whether a row has a word. What the model is told on every row, such as a list of labels, does not count. */
function having(word) {
  const { whole, lessPrompts } = (searched ??= searchedTexts());
  const isIn = whole.map((text) => text.includes(word));
  const timesIn = lessPrompts.map((text) => text.split(word).length - 1);
  const timesSent = (rollout) => [...new Set(messagesOf(rollout, false).map((pair) => pair[1]))].reduce((sum, number) => sum + timesIn[number], 0);
  const everyTimes = rows.flatMap(rolloutsOf).filter((each) => each.calls.length && each.reward !== null).map(timesSent);
  const always = rows.length > 1 && everyTimes.length ? everyTimes.reduce((one, other) => Math.min(one, other)) : 0;
  return (row) => ownTexts(row).some((number) => isIn[number]) || rolloutsOf(row).some((each) => timesSent(each) > always);
}

function matching() {
  const tests = view.words.map(having);
  return rows.filter((row) => [row.group, ""].includes(part("group").value) && tests.every((has) => has(row)));
}

// The list

function refresh() {
  const found = Object.fromEntries(Object.keys(OUTCOMES).map((outcome) => [outcome, []]));
  for (const row of matching()) {
    [row.outcome, row.rank] = judge(row);
    found[row.outcome].push(row);
  }
  const all = Object.values(found).flatMap((some) => some.sort((one, other) => one.rank - other.rank));
  found.failed = all.filter(hasFailure); // A row that also regressed is behind both buttons.
  view.listed = found[view.outcome] ?? all;
  const choices = [["", all], ...Object.entries(found).filter(([outcome, some]) => some.length || outcome === view.outcome)];
  part("outcomes").replaceChildren(...choices.map(([outcome, some]) => outcomeButton(outcome, some.length)));
  part("table").style.setProperty("--lines", view.lines.length);
  const headings = view.lines.map((line) => Object.assign(element("span", "", labels[line]), { title: names[line] }));
  part("columns").replaceChildren(
    element("span", "", "Outcome"), element("span", "", "Row"), element("span", "preview", "Input"), element("span", "rewards", headings),
  );
  part("list").replaceChildren();
  showMore(FIRST_ROWS);
}

function outcomeButton(outcome, count) {
  const choose = () => {
    view.outcome = outcome;
    refresh();
    part("outcomes").querySelector("[aria-pressed=true]").focus();
  };
  return button(outcome, outcome === view.outcome, choose, `${OUTCOMES[outcome] ?? "All"} `, element("span", "", count.toLocaleString("en")));
}

function showMore(count) {
  const list = part("list"), all = view.listed.length;
  list.append(...view.listed.slice(list.childElementCount, list.childElementCount + count).map(listedRow));
  part("more").hidden = list.childElementCount === all;
  part("shown").textContent = all ? `Showing ${list.childElementCount.toLocaleString("en")} of ${all.toLocaleString("en")}` : "No row matches.";
}

/** A reward with three digits, or as many as it takes to tell it from the others and from 1. */
function figure(reward, others) {
  if (reward === null) return "error";
  const distinct = [...others, 1].filter((other) => other !== null && Math.abs(other - reward) > 1e-9);
  const write = (number, digits) => number.toLocaleString("en", { maximumSignificantDigits: Math.max(digits, Math.trunc(Math.abs(number)).toString().length) });
  let digits = 3;
  while (digits < 12 && distinct.some((other) => write(other, digits) === write(reward, digits))) digits++;
  return write(reward, digits);
}

function rewardOf(row, line) {
  const reward = row.means[line];
  if (!row.lines[line].length) return element("span", "dim", "not run");
  const shown = element("span", `reward ${grade(reward)}`, figure(reward, row.means));
  shown.style.setProperty("--share", `${100 * reward}%`);
  return shown;
}

function listedRow(row) {
  // The longest field is the likeliest to be the question.
  const fields = row.input.map((pair) => texts[pair[1]]).sort((one, other) => other.length - one.length);
  const [longest = "", ...others] = fields.map((text) => text.slice(0, PREVIEW_CHARACTERS));
  const summary = element("summary", "",
    element("span", `badge ${row.outcome}`, OUTCOMES[row.outcome]),
    Object.assign(element("code", "", marked(texts[row.id])), { title: texts[row.id] }),
    element("span", "preview", element("bdi", "", marked(longest)), element("span", "dim", others.flatMap((text) => [" · ", element("bdi", "", marked(text))]))),
    element("span", "rewards", view.lines.map((line) => rewardOf(row, line))),
  );
  const listed = element("details", "row", summary);
  listed.addEventListener("toggle", () => listed.append(openedRow(row)), { once: true });
  return listed;
}

// An open row

function openedRow(row) {
  const input = row.input.flatMap(([name, value]) => [element("dt", "", texts[name]), element("dd", "text", marked(texts[value]))]);
  return element("div", "opened", element("dl", "input", input), element("div", "columns", view.lines.map((line) => side(row, line))));
}

function side(row, line) {
  const card = element("div", "card side"), repeats = row.lines[line];
  function show(shown) {
    const choose = (each) => () => {
      show(each);
      card.querySelector("[aria-pressed=true]").focus();
    };
    const rewards = repeats.map((each) => each.reward);
    const choices = repeats.map((each, place) => button(grade(each.reward), each === shown, choose(each), `Run ${place + 1}: ${figure(each.reward, rewards)}`));
    card.replaceChildren(element("h3", "", rewardOf(row, line), names[line]));
    if (repeats.length > 1) card.append(element("div", "repeats", choices));
    if (shown) card.append(rollout(shown));
  }
  show(repeats.toSorted((one, other) => (one.reward ?? -Number.MAX_VALUE) - (other.reward ?? -Number.MAX_VALUE))[0]);
  return card;
}

function rollout({ id, facts, said, calls }) {
  const block = (className, [heading, text]) => element("div", className, element("h4", "", texts[heading]), element("div", "text", marked(texts[text])));
  const message = (pair) => block(texts[pair[0]] === "assistant" ? "message reply" : "message", pair);
  const copier = button("", null, () => copy(copier, texts[id]), "Copy");
  return element("div", "rollout",
    said.map((pair) => block("said", pair)),
    calls.map(([about, messages]) => element("div", "call", element("div", "head", texts[about]), messages.map(message))),
    texts[id] ? element("div", "rollout-id", element("div", "head", element("div", "", texts[facts]), element("code", "", marked(texts[id]))), copier) : null,
  );
}

// Controls

function offer(select, choices, onchange) {
  select.append(...choices.map(([value, label]) => new Option(label, value)));
  Object.assign(select, { hidden: choices.length < 3, onchange });
}

const everyLine = view.lines;
let applied;

/** List the rows that the controls ask for, unless they are listed already. */
function applyControls() {
  const [group, against, query] = ["group", "against", "query"].map((id) => part(id).value);
  const asked = JSON.stringify([group, against, query]);
  if (asked === applied) return;
  applied = asked;
  view.lines = against ? [0, Number(against)] : everyLine;
  view.words = [...folded(query).matchAll(/"([^"]+)"?|([^\s"]+)/g)].map((found) => found[1] ?? found[2]);
  refresh();
}

if (rows.length) {
  const groups = [...new Set(rows.map((row) => row.group))];
  offer(part("group"), [["", "All rows"], ...groups.map((group) => [group, group])], applyControls);
  offer(part("against"), [["", "All prompts"], ...everyLine.slice(1).map((line) => [line, `${labels[0]} and ${labels[line]}`])], applyControls);
  part("query").oninput = applyControls;
  part("more").onclick = () => {
    const shown = part("list").childElementCount;
    showMore(MORE_ROWS);
    part("list").children[shown].querySelector("summary").focus({ preventScroll: true });
  };
  applyControls();
  // After Back, the browser may put the controls' old values back without an event.
  addEventListener("pageshow", () => setTimeout(applyControls));
}

for (const copier of document.querySelectorAll("[data-prompt]")) {
  copier.onclick = () => copy(copier, prompts[copier.dataset.prompt][copier.dataset.module]);
}

// A link to a tried prompt opens it.
document.addEventListener("click", ({ target }) => {
  let linked = part(target.closest("a[href]")?.getAttribute("href").slice(1));
  for (; linked instanceof HTMLDetailsElement; linked = linked.parentElement) linked.open = true;
});
