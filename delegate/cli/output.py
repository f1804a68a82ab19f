"""Tables, JSON and progress. Whatever comes from a file or a driver is shown as plain text."""

import json
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.status import Status
from rich.table import Table
from rich.text import Text

Block = str | Table

PIPE_WIDTH = 10_000  # a row in a pipe is never wrapped
LOG_SECONDS = 10  # between lines of progress, where there is no terminal


def printable(text: str) -> str:
    """The text with control characters spelled out, so that none reaches a terminal or XML."""
    return "".join(x if x.isprintable() or x == "\n" else ascii(x)[1:-1] for x in text)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], numbers: range) -> Table:
    """Makes a table of plain text. `numbers` has the columns that align to the right."""
    made = Table(box=None, pad_edge=False)
    for position, heading in enumerate(headings):
        right = position in numbers
        made.add_column(
            heading, justify="right" if right else "left", overflow="fold", no_wrap=right
        )
    for row in rows:
        made.add_row(*(Text(printable(str(cell))) for cell in row))
    return made


def show(blocks: Sequence[Block]) -> None:
    console = Console()
    for block in blocks:
        if isinstance(block, str):
            text = printable(block)
        else:
            with console.capture() as captured:
                console.size = console.size if console.is_terminal else (PIPE_WIDTH, 1)
                console.print(block)
            text = "\n".join(line.rstrip() for line in captured.get().splitlines())
        print(text.encode(console.encoding, "backslashreplace").decode(console.encoding))


def as_json(data: Any) -> str:
    """Formats data as JSON. JSON has no infinity and no NaN, so they become null."""
    return json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None), indent=2)


class _Progress(logging.Handler):
    def __init__(self, status: Status) -> None:
        super().__init__()
        self._status, self._warned = status, set[str]()
        self._start = self._printed = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        message, console = printable(record.getMessage()), self._status.console
        now = time.monotonic()
        if record.levelno >= logging.WARNING:
            if message not in self._warned:
                self._warned.add(message)
                console.print(Text(f"warning: {message}"), soft_wrap=True)
        elif console.is_terminal:
            self._status.update(Text(message.partition("\n")[0]))
        elif getattr(record, "is_progress", False) and now - self._printed >= LOG_SECONDS:
            self._printed = now
            console.print(Text(f"after {now - self._start:.0f} s: {message}"), soft_wrap=True)


@contextmanager
def progress() -> Iterator[None]:
    """Shows the library's log beside a spinner, on a terminal, and else a long compile's progress.

    Each warning shows once, anywhere.
    """
    # It redraws seldom, so that timings are not disturbed.
    status = Status("starting", console=Console(stderr=True), refresh_per_second=2)
    logger, handler = logging.getLogger("delegate"), _Progress(status)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        if status.console.is_terminal:
            status.start()
        yield
    finally:
        status.stop()
        logger.removeHandler(handler)
        logger.setLevel(level)
