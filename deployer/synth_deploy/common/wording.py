"""How counts, figures and long texts are written for people, in a terminal and in a report alike."""

import math
from decimal import Decimal

LONG_CHARACTERS = 400


def count_text(count: int, noun: str) -> str:
    """Write a count with its noun, such as "1 file" or "2,000 files"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def figure(value: float | None, *others: float | None) -> str:
    """Write a number with three digits, or as many as it takes to tell it from `others` and from 1."""
    if value is None:
        return "unknown"

    def rounded(number: float, digits: int) -> str:
        if abs(number) >= 999.5:
            return f"{number:,.{max(digits - 4, 0)}f}"
        text = f"{number:.{digits}g}"
        return f"{Decimal(text):f}" if abs(number) > 1e-9 else text  # 0.00005, not 5e-05

    known = (other for other in (*others, 1) if other is not None)
    distinct = [other for other in known if not math.isclose(other, value, abs_tol=1e-12)]
    texts = (
        rounded(value, digits)
        for digits in range(3, 13)
        if all(rounded(value, digits) != rounded(other, digits) for other in distinct)
    )
    return next(texts, repr(value))


def signed(change: float) -> str:
    """Write a change with its sign."""
    return f"{change:+,.0f}" if abs(change) >= 99.5 else f"{change:+.2g}"


def mean_text(mean: float | None, rows: int | None) -> str:
    """Write a mean with the rows that it covers, if those are known: "0.5 on 12 rows"."""
    return figure(mean) + (f" on {count_text(rows, 'row')}" if rows else "")


def split_middle(text: str) -> tuple[str, str, str]:
    """Split a text into its start, a middle that may be left out, and its end. A short text is all start."""
    ends = LONG_CHARACTERS // 4
    return (text[:ends], text[ends:-ends], text[-ends:]) if len(text) > LONG_CHARACTERS else (text, "", "")


def shortened(text: str) -> str:
    """Replace the middle of a long text with a mark that counts its characters."""
    start, middle, end = split_middle(text)
    return f"{start} [... {len(middle):,} characters ...] {end}" if middle else text
