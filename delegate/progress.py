"""Tells the log how far along slow work is."""

import logging
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

log = logging.getLogger(__name__)

Item = TypeVar("Item")

INTERVAL_SECONDS = 0.5  # so quick work says nothing


def tell(message: str, *arguments: object) -> None:
    log.info(message, *arguments, extra={"is_progress": True})


def counted(items: Collection[Item], doing: str) -> Iterator[Item]:
    """The items, with a line such as "compiling kernel 3 of 40" now and then."""
    last = time.monotonic()
    for number, item in enumerate(items, 1):
        if (now := time.monotonic()) - last >= INTERVAL_SECONDS:
            tell("%s %d of %d", doing, number, len(items))
            last = now
        yield item
