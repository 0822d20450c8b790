"""Puts the page together, and writes it."""

import base64
import hashlib
import os
from contextlib import suppress
from pathlib import Path

import jinja2

from synth_deploy.common.errors import UsageError
from synth_deploy.common.home import private_file
from synth_deploy.common.wording import figure, shortened, signed, split_middle
from synth_deploy.report.content import Report
from synth_deploy.report.page.diffs import differences
from synth_deploy.report.page.packing import pack
from synth_deploy.report.page.pictures import Scale

_FOLDER = Path(__file__).parent


def prepare_place(path: Path) -> None:
    """Make a report's folder, or refuse a path that cannot be written. Call it before anything is spent."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    is_device = path.exists() and not path.is_file()
    if path.is_dir() or not (is_device or (path.parent.is_dir() and os.access(path.parent, os.W_OK))):
        raise UsageError(f"Cannot write {path}.", hint="Name a file in a folder that you may write to.")


def write_report(path: Path, report: Report) -> Path:
    """Write a report as one HTML file that only its owner can read."""
    with private_file(path) as file:
        file.write(_html(report).encode(errors="replace"))
    return path


def _html(report: Report) -> str:
    """Render the whole page, with its style, script and data inside it."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    for helper in (differences, figure, shortened, signed, split_middle, Scale):
        environment.globals[helper.__name__] = helper
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = (_FOLDER / "rows.js").read_text(encoding="utf-8")
    return environment.get_template("page.html").render(
        report=report,
        by_id=report.prompts_by_id,
        data=pack(report),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
