"""For our own programs, most of whose start is imports. Never for a program that has imported us."""

import atexit
import gc
import sys


def import_quickly() -> None:
    # The collector would walk the modules' objects again and again, and at exit.
    gc.set_threshold(300_000)
    atexit.register(gc.freeze)
    # httpx would load a command line of its own, with click and pygments. It does without if that fails.
    sys.modules["httpx._main"] = None  # type: ignore[assignment]
