"""How one text became another."""

import difflib
import re

# Comparing is quadratic at worst, so long prompts are compared by line, and very long ones not at all.
_MOST_PIECES = 4000


def differences(before: str, after: str) -> list[tuple[str, str, str]]:
    """Compare two texts. Return stretches of (kept text, removed text, added text)."""
    for piece in (r"\s*\w+|\s*[^\w\s]|\s+", r"[^\n]*\n|[^\n]+"):
        old, new = re.findall(piece, before), re.findall(piece, after)
        if len(old) + len(new) <= _MOST_PIECES:
            return _stretches(old, new)
    return _stretches([before], [after])


def _stretches(old: list[str], new: list[str]) -> list[tuple[str, str, str]]:
    """Match two lists of pieces. A stray word that two rewritten passages share counts as changed."""
    blocks = difflib.SequenceMatcher(None, old, new).get_matching_blocks()
    found, kept, old_end, new_end = [], "", 0, 0
    for old_start, new_start, size in blocks:
        is_first = old_start == new_start == 0
        is_last = old_start + size == len(old) and new_start + size == len(new)
        ends_a_line = any(piece.endswith("\n") for piece in new[new_start : new_start + size])
        if size > 2 or is_first or is_last or ends_a_line:
            found.append((kept, "".join(old[old_end:old_start]), "".join(new[new_end:new_start])))
            old_end, new_end = old_start + size, new_start + size
            kept = "".join(new[new_start:new_end])
    return found
