"""Which platforms this machine can reach, and which of them has a deployment."""

import difflib
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from synth_deploy.common.errors import PlatformError, UsageError
from synth_deploy.deploying.deployment import BaseDeployment
from synth_deploy.platform.base import Platform, ServedBy, open_account
from synth_deploy.project.platform_settings import platform_names
from synth_deploy.project.settings import NAME_PATTERN, NAME_RULE

T = TypeVar("T")


@dataclass
class Survey(Generic[T]):
    """The answer of each platform that could be asked, and the error of each that could not."""

    answers: dict[str, T] = field(default_factory=dict)
    skipped: dict[str, PlatformError] = field(default_factory=dict)


def survey(ask: Callable[[Platform], T], on: str | None, account: Mapping[str, Any]) -> Survey[T]:
    """Call `ask` on the platform `on`, or on every platform that is installed and has credentials."""
    if on:
        return Survey({on: ask(open_account(on, account))})
    result: Survey[T] = Survey()
    with ThreadPoolExecutor() as pool:
        asked = {
            name: pool.submit(lambda each: ask(open_account(each, account)), name)
            for name in platform_names()
        }
        for name, answer in asked.items():
            try:
                result.answers[name] = answer.result()
            except PlatformError as error:
                result.skipped[name] = error
    return result


def find_platform(name: str, on: str | None, account: Mapping[str, Any], *, strict: bool = False) -> Platform:
    """The platform that has a deployment of this name, even a half-made one.

    Where several have it, a stopped deployment gives way to the others, unless `strict`.
    """
    if not re.fullmatch(NAME_PATTERN, name):
        raise UsageError(
            f"{name!r} is not a deployment's name.", hint=f"A name is {NAME_RULE}. See: synth-deploy ls"
        )
    found = survey(lambda platform: (platform, platform.names()), on, account)
    matches = [platform for platform, names in found.answers.values() if name in names]
    if len(matches) > 1 and not strict:
        matches = [each for each in matches if each.served_by(name) is not ServedBy.NOBODY] or matches
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise UsageError(
            f"There is a deployment named {name} on {' and on '.join(each.name for each in matches)}.",
            hint=f"Say which: {' or '.join(f'--on {each.name}' for each in matches)}",
        )
    close = difflib.get_close_matches(
        name, [each for _, names in found.answers.values() for each in names], 1
    )
    raise UsageError(
        f"There is no deployment named {name} on {' or '.join(found.answers)}.",
        detail="\n".join(f"Skipped {each}: {error.message}" for each, error in found.skipped.items()),
        hint=f"Did you mean {close[0]}?" if close else "See what there is: synth-deploy ls",
    )


def find_deployment(name: str, on: str | None, account: Mapping[str, Any]) -> BaseDeployment:
    """The deployment of this name, on the platform `on` or on whichever has it."""
    platform = find_platform(name, on, account)
    try:
        return BaseDeployment(platform, name)
    except UsageError:
        raise UsageError(
            f"The first deploy of {name} has not finished.",
            hint=f"Deploy it again, or remove it: synth-deploy down {name} --on {platform.name}",
        ) from None
