"""Keeps a thread's loops under a driver's limit.

Mesa 22's llvmpipe silently leaves every loop once a thread has made 65,535 iterations.
"""

from collections.abc import Iterator

from delegate.codegen.kernel import Loop, Statement, When
from delegate.errors import DeviceError

MAX_COPIES = 256  # of one loop body; beyond this, compiling takes minutes


def fit_loop_limit(body: list[Statement], limit: int) -> None:
    """Unrolls the busiest loops, in place, until the iterations fit."""
    while True:
        loops = list(_iterations(body, 1))
        total = sum(iterations for _, iterations in loops)
        if total < limit:
            return
        busiest, _ = max(loops, key=lambda pair: pair[1])
        busiest.unroll = min(busiest.unroll * 2, busiest.count)
        if _copies(body) > MAX_COPIES:
            raise DeviceError(f"a kernel's loops are too long for the driver's limit of {limit:,}")


def _iterations(body: list[Statement], entries: int) -> Iterator[tuple[Loop, int]]:
    for statement in body:
        if isinstance(statement, When):
            yield from _iterations(statement.body, entries)
        elif isinstance(statement, Loop):
            if statement.unroll < statement.count:
                # The test that ends a loop counts as an iteration too.
                yield statement, entries * (statement.count // statement.unroll + 1)
            yield from _iterations(statement.body, entries * statement.count)


def _copies(body: list[Statement]) -> int:
    blocks = [each for each in body if isinstance(each, Loop | When)]
    counts = [
        _copies(each.body) * (each.unroll if isinstance(each, Loop) else 1) for each in blocks
    ]
    return max(counts, default=1)
