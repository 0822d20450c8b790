"""The SDK's errors, as errors that say what to do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import modal.exception

from synth_deploy.common.errors import PlatformError
from synth_deploy.common.retries import Tries

LOG_IN = "Run `modal setup`, or set MODAL_TOKEN_ID and MODAL_TOKEN_SECRET."
BUILD_LOG_ENTRIES = 30
# Modal counts new apps by the minute.
RATE_LIMIT_SECONDS = 75

T = TypeVar("T")


@contextmanager
def translate_errors() -> Iterator[None]:
    """Turn the SDK's errors into a `PlatformError` with a remedy."""
    try:
        yield
    except modal.exception.AuthError as error:
        raise PlatformError(
            "There are no working Modal credentials.", detail=str(error), hint=LOG_IN
        ) from None
    except modal.exception.ImageBuildError as error:
        raise PlatformError(
            "Modal could not build the image.",
            detail=build_failure(error),
            hint="Check --image, --apt and the task's dependencies.",
        ) from None
    except (modal.exception.ConnectionError, modal.exception.ServiceError, TimeoutError) as error:
        raise PlatformError(
            "Modal cannot be reached.",
            detail=str(error),
            hint="Check the network and https://status.modal.com, then run the command again.",
        ) from None
    except modal.exception.ResourceExhaustedError as error:
        raise PlatformError(
            "The Modal workspace has reached one of its limits.",
            detail=str(error),
            hint="Run the command again in a minute, or see the plan and usage at https://modal.com/settings.",
        ) from None
    except modal.Error as error:
        raise PlatformError("Modal refused the request.", detail=str(error)) from None


def retry_refused(call: Callable[[], T], seconds: float = RATE_LIMIT_SECONDS) -> T:
    """Repeat a call while Modal refuses it as over a rate limit, which the SDK does not do."""
    tries = Tries(seconds, first_pause=0.05, longest_pause=15)
    return tries.call(call, retry_if=lambda error: isinstance(error, modal.exception.ResourceExhaustedError))


def build_failure(error: modal.exception.ImageBuildError) -> str:
    """The end of a failed image's build log, which has the reason that the error itself lacks."""
    log = ""
    with suppress(modal.Error):
        entries = modal.Image.from_id(error.image_id).logs.tail(BUILD_LOG_ENTRIES)
        log = "".join(entry.message for entry in entries)
    return f"{log.rstrip()}\n{error}".strip()
