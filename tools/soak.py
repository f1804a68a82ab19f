"""Watches memory, threads and file descriptors over a long run. Linux only.

python -m tools.soak --backend opencl
"""

import gc
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from delegate import load_delegate
from delegate.measuring import interpreters
from delegate.measuring.interpreters import read_model
from delegate.modelbuilder import ModelBuilder

ALLOWED_MEGABYTES = 20
WARM_UP_SHARE = 10  # a tenth as many steps come first, and do not count
IDLE_SECONDS, ALLOWED_IDLE_SHARE = 1.0, 0.02


class Usage(NamedTuple):
    megabytes: float
    threads: int
    descriptors: int

    @classmethod
    def now(cls) -> "Usage":
        gc.collect()
        time.sleep(0.2)  # some drivers free on another thread
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        counts = (len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd"))
        return cls(pages * os.sysconf("SC_PAGE_SIZE") / 1e6, *counts)


def _two_layers() -> bytes:
    """Its tensors are large enough that leaking any one of them shows."""
    model, weights = ModelBuilder(), np.full((16, 1, 1, 16), 0.1, np.float32)
    image = model.op("CONV_2D", model.input((1, 64, 64, 16)), weights, weights[:, 0, 0, 0])
    model.output(model.op("MAX_POOL_2D", image, filter=2))
    return model.build()


def _holds_steady(name: str, step: Callable[[], object], count: int) -> bool:
    for _ in range(count // WARM_UP_SHARE + 1):
        step()
    before = Usage.now()
    for _ in range(count):
        step()
    memory, threads, descriptors = (b - a for a, b in zip(before, Usage.now(), strict=True))
    print(f"{count} {name}: {memory:+.1f} MB, {threads:+} threads, {descriptors:+} descriptors")
    return memory < ALLOWED_MEGABYTES and threads <= 0 and descriptors <= 0


@click.command(help=__doc__)
@click.argument("model", required=False)
@click.option("--backend", default="unset")
@click.option("--cycles", default=300, help="Of create, invoke and close.")
@click.option("--invokes", default=10_000)
def main(model: str | None, backend: str, cycles: int, invokes: int) -> None:
    content, options = read_model(model or _two_layers()), {"backend": backend}
    lasting = interpreters.load(content, 2, [load_delegate(options)])
    inputs = interpreters.seeded_inputs(lasting.get_input_details())

    def cycle() -> None:
        with load_delegate(options) as gpu:
            interpreters.infer(interpreters.load(content, 2, [gpu]), inputs)

    steady = _holds_steady("cycles", cycle, cycles)
    steady &= _holds_steady("invokes", lambda: interpreters.infer(lasting, inputs), invokes)
    start = time.process_time()
    time.sleep(IDLE_SECONDS)
    share = (time.process_time() - start) / IDLE_SECONDS
    print(f"idle: {share:.1%} of a core")
    sys.exit(not (steady and share < ALLOWED_IDLE_SHARE))


if __name__ == "__main__":
    main()
