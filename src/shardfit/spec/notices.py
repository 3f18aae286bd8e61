"""Messages to the user. They go to standard error, because standard output is the script's."""

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """Control characters, which a file name or a model's answer may hold, are shown and not obeyed."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def say(message: str) -> None:
    sys.stderr.write(f"shardfit: {harmless(message)}\n")
    sys.stderr.flush()


def announce(message: str) -> None:
    """Print a message once per job, from code that every rank runs."""
    if os.environ.get("RANK", "0") == "0":
        say(message)


@contextlib.contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """Yields a function that shows what is being done, each time in the place of the last. Only a terminal gets it."""

    def write(text: str) -> None:
        if sys.stderr.isatty():
            sys.stderr.write(f"\r\x1b[K{harmless(text)[: shutil.get_terminal_size().columns - 1]}")
            sys.stderr.flush()

    try:
        yield lambda text: write(f"shardfit: {text}")
    finally:
        write("")


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
