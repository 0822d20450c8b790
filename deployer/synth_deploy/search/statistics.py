"""Statistics on the rewards of two prompts that ran on the same rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

Rewards = Mapping[str, float | None]
"""By row. None is a rollout that failed."""

_NORMAL_QUANTILE = 1.959964


@dataclass(frozen=True)
class PairedTest:
    """How the second prompt's rewards differ from the first's, row by row."""

    rows: int
    """Those on which both have a reward. The figures below are for these."""
    left_out: int
    first: float
    second: float
    gain: float
    low: float
    high: float
    """The 95% interval of second minus first."""
    is_gain: bool
    is_loss: bool
    """Both hold only if they would hold whatever the failed rollouts had scored."""


def paired_rewards(first: Rewards, second: Rewards) -> list[tuple[float, float]]:
    """Return both prompts' rewards on each row where both have one."""
    pairs = ((reward, second.get(row)) for row, reward in first.items())
    return [(one, other) for one, other in pairs if one is not None and other is not None]


def paired_test(first: Rewards, second: Rewards) -> PairedTest | None:
    """Compare two prompts' rewards. Return None if no row has a reward from both."""
    both = [(first[row], second[row]) for row in first if row in second]
    if not (pairs := paired_rewards(first, second)):
        return None
    low, high = interval(pairs)
    return PairedTest(
        rows=len(pairs),
        left_out=len(both) - len(pairs),
        first=fmean(old for old, _ in pairs),
        second=fmean(new for _, new in pairs),
        gain=fmean(change(old, new) for old, new in pairs),
        low=low,
        high=high,
        is_gain=low > 0 and _gains_at_worst(both),
        is_loss=high < 0 and _gains_at_worst([(new, old) for old, new in both]),
    )


def interval(pairs: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """Return a 95% interval for the mean of (second - first).

    It is the paired t interval after adding one win and one loss of the largest size seen. The plain one
    would be certain of a gain after two rows that both improved.
    """
    changes = [change(old, new) for old, new in pairs]
    size = max(map(abs, changes)) or max(abs(old) for old, _ in pairs) or 1
    low, high = _t_interval([*changes, size, -size])
    if all(0 <= reward <= 1 for pair in pairs for reward in pair):
        return max(low, -1), min(high, 1)
    return low, high


def change(old: float, new: float) -> float:
    """Return new - old, or 0 where they differ only by rounding, as 0.3 and 0.1 + 0.2 do."""
    return 0.0 if math.isclose(old, new, abs_tol=1e-12) else new - old


def standard_score(changes: Sequence[float]) -> float:
    """Return the mean of some changes in standard errors, as if their true mean were 0.

    One row that improved gives 1, four give 2, and as many wins as losses give 0.
    """
    return math.fsum(changes) / (math.hypot(*changes) or 1)


def mean_interval(rewards: Sequence[float]) -> tuple[float, float]:
    """Return a 95% t interval for a mean, after adding one reward at each end of the range."""
    least, most = min(rewards), max(rewards)
    if least >= 0 and most <= 1:
        low, high = _t_interval([*rewards, 0, 1])
        return max(min(low, fmean(rewards)), 0), min(max(high, fmean(rewards)), 1)
    return _t_interval([*rewards, least, most])


def _gains_at_worst(both: Sequence[tuple[float | None, float | None]]) -> bool:
    """Tell whether a gain holds if the first prompt's failures score highest, and the second's lowest."""
    seen = [reward for pair in both for reward in pair if reward is not None]
    least, most = min(seen), max(seen)
    filled = [
        (most if old is None else old, least if new is None else new)
        for old, new in both
        if (old, new) != (None, None)
    ]
    return interval(filled)[0] > 0


def _t_interval(values: Sequence[float]) -> tuple[float, float]:
    margin = _t_quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - margin, fmean(values) + margin


def _t_quantile(degrees: int) -> float:
    """Return Student's 97.5% point, from its series around the normal one."""
    z = _NORMAL_QUANTILE
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return z + sum(term / math.pow(degrees, power) for power, term in enumerate(terms, 1))
