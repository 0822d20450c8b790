"""The prompts that users name: `seed`, a session's best, or a file.

A text file is the one module's text. A JSON or TOML file names its modules. For a DSPy program, the JSON
file is the one that `program.save` writes.
"""

import copy
import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path

import tomlkit

from synth_deploy.common.errors import UsageError
from synth_deploy.common.home import private_file
from synth_deploy.contract.json_values import Json, section
from synth_deploy.project.settings import NAME_PATTERN
from synth_deploy.search.results import best_texts, front_texts
from synth_deploy.search.shapes import Candidate
from synth_deploy.sessions.machine import service_of
from synth_deploy.sessions.saved import is_saved_file
from synth_deploy.sessions.session import Session, find_session

SEED = "seed"
MAX_CHARACTERS = 1_000_000
_WITH_MODULE_NAMES = (".json", ".toml")

PromptSource = str | Path | Session | Mapping[str, str]
"""`seed`, a file, a session, its id or its deployment's name, or the modules' texts themselves."""


def session_named(source: str) -> Session | None:
    """The session that an id, a saved file or a deployment's name stands for. None for any other source."""
    if not (is_saved_file(source) or (source != SEED and _is_name(source))):
        return None
    return find_session(source, with_results=True)


def _is_name(source: str) -> bool:
    """Whether the text is an id or a deployment's name, and no file. Hosted runs start with `gepa_`."""
    return bool(re.fullmatch(rf"(sess|gepa)_[\w-]+|{NAME_PATTERN}", source)) and not Path(source).is_file()


def label(source: PromptSource, position: int) -> str:
    """The name under which a table shows this prompt."""
    if isinstance(source, Mapping):
        return f"prompt {position}"
    return source.session_id if isinstance(source, Session) else str(source)


def check_readable(source: str) -> None:
    """Raise if the source cannot be found or read. It needs no task, so it can precede a deploy."""
    if source != SEED and not session_named(source):
        read_prompt(Path(source).expanduser(), modules=["any"])


def resolve(source: PromptSource, seed: Candidate) -> Candidate:
    """Read a source as a candidate. A module that it leaves out gets the seed prompt's text."""
    if source == SEED:
        return seed
    if isinstance(source, str) or (isinstance(source, Path) and is_saved_file(source.name)):
        source = session_named(str(source)) or source
    found: object
    if isinstance(source, Session):
        name, found = f"The session {source.session_id}", _best(source, seed)
    elif isinstance(source, Mapping):
        name, found = "The prompt", dict(source)
    else:
        name, found = str(source), read_prompt(Path(source).expanduser(), list(seed))
    modules = f"The task's modules: {', '.join(seed)}."
    if not (found and isinstance(found, dict) and all(isinstance(text, str) for text in found.values())):
        raise UsageError(f"{name} must map each module's name to its text.", hint=modules)
    if unknown := [module for module in found if module not in seed]:
        raise UsageError(f"{name} has a module {unknown[0]!r:.80}, which the task does not.", hint=modules)
    emptied = [module for module, text in found.items() if seed[module].strip() and not text.strip()]
    if emptied and isinstance(source, str | Path):
        raise UsageError(
            f"{name} has no text for {emptied[0]!r}.",
            hint="Save the prompt in it, or leave the module out to use the seed prompt's text.",
        )
    return seed | found


def absolute_source(source: str) -> str:
    """Make a file's path absolute, so that a later command finds it. Any other source stays as it is."""
    return source if source == SEED or _is_name(source) else str(Path(source).expanduser().absolute())


def _best(session: Session, seed: Candidate) -> Candidate:
    """A session's best prompt. The hosted service names no modules, so its texts are matched by order."""
    results = session.results()
    best, named = best_texts(results), "candidate" in (results["best_prompt"] or {})
    return best if named or len(best) != len(seed) else dict(zip(seed, best.values(), strict=True))


def read_prompt(path: Path, modules: Sequence[str]) -> object:
    """Parse a prompt file into texts by module, which `resolve` then checks. `modules` are the task's."""
    suffix, text = _suffix(path), _read_text(path)
    if suffix in _WITH_MODULE_NAMES:
        try:
            found = json.loads(text) if suffix == ".json" else tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path} is not valid {suffix[1:].upper()}: {error}.") from None
        signatures = _dspy_signatures(found) if isinstance(found, dict) else {}
        return {name: each["instructions"] for name, each in signatures.items()} or found
    if len(modules) != 1:
        raise UsageError(
            f"{path} is one text, and the task has several modules: {', '.join(modules)}.",
            hint=f'Name them in a .json or .toml file, such as {{{json.dumps(modules[0])}: "..."}}.',
        )
    return {modules[0]: text}


def _dspy_signatures(state: Json) -> dict[str, Json]:
    """The signature of each predictor in a saved DSPy program, by module. Empty for any other JSON."""
    predictors = {"self": state} | {name: section(state, name) for name in state}
    signatures = {name: section(each, "signature") for name, each in predictors.items()}
    return {name: each for name, each in signatures.items() if "instructions" in each}


def write_result(path: Path, session: Session, candidate_id: str | None = None) -> None:
    """Write a session's best prompt, or another one of its Pareto front."""
    results = session.results()
    candidate = front_texts(results, candidate_id) if candidate_id else best_texts(results)
    record = service_of(session.session_id).store.find(session.session_id)
    program = section(record.plan or {}, "program") if record else {}
    state = copy.deepcopy(section(section(program, "metadata"), "dspy_state"))
    for module, signature in _dspy_signatures(state).items():
        signature["instructions"] = candidate.get(module, signature["instructions"])
    write_prompt(path, candidate, state)


def write_prompt(path: Path, candidate: Candidate, dspy_state: Json | None = None) -> None:
    """Write a prompt to a file, from which it reads back exactly. A JSON file gets any `dspy_state`."""
    suffix, text = _suffix(path), next(iter(candidate.values()))
    if suffix == ".json":
        # JSON's own escape for half a surrogate pair is the one that Python writes.
        content = (json.dumps(dspy_state or candidate, indent=2, ensure_ascii=False) + "\n").encode(
            errors="backslashreplace"
        )
    elif suffix != ".toml" and len(candidate) > 1:
        raise UsageError(
            f"The prompt has several modules, which a text file cannot hold: {', '.join(candidate)}.",
            hint=f"Write it to {path.with_suffix('.toml')} or {path.with_suffix('.json')}.",
        )
    else:
        text = tomlkit.dumps(candidate) if suffix == ".toml" else text
        content = text.encode(errors="replace")
        if "\r" in text or content.decode("utf-8-sig") != text:
            raise UsageError(
                f"The prompt has characters that {path.name} would not keep, such as a carriage return.",
                hint=f"Write it to {path.with_suffix('.json')}.",
            )
    with private_file(path) as file:
        file.write(content)


def _suffix(path: Path) -> str:
    """A prompt file's suffix. Raises for a format whose markup would be taken for the prompt."""
    if (suffix := path.suffix.lower()) in (".yaml", ".yml", ".jsonl", ".json5", ".jsonc", ".prompty"):
        raise UsageError(
            f"{path} cannot be a prompt file: {suffix} is not supported.",
            hint='Use a .txt file with the text alone, or a .json or .toml file such as {"system": "..."}.',
        )
    return suffix


def _read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise UsageError(
            f"The prompt {path} cannot be read: {error.strerror}.",
            hint="Give `seed`, a file, a session's id or a deployment's name.",
        ) from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8.", hint="Save it as UTF-8.") from None
    if len(text) > MAX_CHARACTERS:
        raise UsageError(f"{path} is longer than a prompt may be: {MAX_CHARACTERS:,} characters.")
    if not text.strip():
        raise UsageError(f"{path} is empty.", hint="Save the prompt in it.")
    return text
