"""Runs models that lie through the stock interpreter, with and without the delegate.

python -m tools.fuzz --count 20000 --backend cpu
"""

import multiprocessing
import os
import re
import resource
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import click
import numpy as np

from delegate import get_backend, load_delegate
from delegate.graph import Array
from delegate.measuring import interpreters
from delegate.measuring.comparison import difference
from tools.mutations import lying_model

STOCK_SECONDS, OUR_SECONDS = 3, 20
MEMORY_BYTES = 3 << 30
LARGEST_INPUT = 1 << 22
LARGEST_SCALE = 1e6
TOLERANCE = 1e-3
UNEXPECTED_ERROR = re.compile(r"\b(?!Memory)\w+Error\(")  # what we did not foresee has its repr


@dataclass
class Outcome:
    survived: bool = False
    all_ours: bool = False
    error: str = ""
    outputs: list[tuple[Array, float]] | None = None  # with each one's scale


def _has_sane_scales(interpreter: Any) -> bool:
    """Otherwise the stock kernels' fixed-point multipliers overflow, and they are no reference."""
    details = interpreter.get_tensor_details()
    scales = [x for each in details for x in each["quantization_parameters"]["scales"]]
    return all(1 / LARGEST_SCALE < scale < LARGEST_SCALE for scale in scales)


def _attempt(content: bytes, backend: str | None, xnnpack: bool, pipe: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    outcome = Outcome()
    try:
        delegates = [load_delegate({"backend": backend, "cache_allowed": False})] if backend else []
        interpreter = interpreters.parse(content, delegates=delegates, xnnpack=xnnpack)
        outcome.all_ours = any(gpu.report.partitions and not gpu.report.left for gpu in delegates)
        pipe.send(outcome)
        interpreter.allocate_tensors()
        details = interpreter.get_input_details()
        if all(each["shape"].prod(dtype=float) <= LARGEST_INPUT for each in details):
            outputs = interpreters.infer(interpreter, interpreters.seeded_inputs(details))
            scales = [each["quantization"][0] for each in interpreter.get_output_details()]
            if all(each.size <= LARGEST_INPUT for each in outputs) and _has_sane_scales(
                interpreter
            ):
                outcome.outputs = list(zip(outputs, scales, strict=True))
    except Exception as error:
        outcome.error = str(error) or repr(error)
    outcome.survived = True
    pipe.send(outcome)


def _in_child(content: bytes, backend: str | None, xnnpack: bool = False) -> Outcome:
    context, outcome = multiprocessing.get_context("fork"), Outcome()
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_attempt, args=(content, backend, xnnpack, theirs))
    child.start()
    theirs.close()
    patience = OUR_SECONDS if backend else STOCK_SECONDS
    with suppress(EOFError):
        while not outcome.survived and ours.poll(patience):
            outcome = ours.recv()
    child.kill()
    child.join()
    return outcome


def judge(content: bytes, backend: str) -> tuple[str, str | None]:
    """What became of the model, and our fault if there is one."""
    stock, ours = _in_child(content, None), _in_child(content, backend)
    if not ours.survived:
        # Code that reads past its memory survives by luck, so the stock kernels get more tries.
        blamed = ours.all_ours or all(_in_child(content, None).survived for _ in range(5))
        return "killed the stock kernels", "it crashed or hung" if blamed else None
    if "delegate: " in ours.error:
        return "failed clearly", ours.error if UNEXPECTED_ERROR.search(ours.error) else None
    if ours.error or not ours.all_ours:
        return "was left, or did not load", None
    gap = gap_between(ours, stock)
    if gap > TOLERANCE and (other := _in_child(content, None, xnnpack=True)).outputs:
        gap = min(gap, gap_between(ours, other))  # the two kernel sets can be over a step apart
    return "ran", f"its answer differs by {gap:.1e}" if gap > TOLERANCE else None


def gap_between(ours: Outcome, stock: Outcome) -> float:
    """A NaN or an infinity on one side alone is an infinite gap."""
    pairs = zip(ours.outputs or [], stock.outputs or [], strict=False)
    gaps = (difference(_unclamped(a), _unclamped(b), scale) for (a, _), (b, scale) in pairs)
    return max(gaps, default=0.0)


def _unclamped(values: Array) -> Array:
    """The built-in kernels clamp an infinite result to the largest float."""
    if values.dtype != np.float32:
        return values
    return np.where(abs(values) == np.finfo(np.float32).max, np.copysign(np.inf, values), values)


@click.command(help=__doc__)
@click.option("--first", default=0, help="The first seed.")
@click.option("--count", default=20_000)
@click.option("--backend", default="cpu")
def main(first: int, count: int, backend: str) -> None:
    interpreters.stock_module()
    get_backend("cpu").available()  # children need not import the compiler, and it survives fork
    fates = Counter[str]()
    for seed in range(first, first + count):
        content, description = lying_model(seed)
        fate, fault = judge(content, backend)
        fates["FAULT" if fault else fate] += 1
        if fault:
            print(f"seed {seed}, {description}: {fault}", flush=True)
    print(", ".join(f"{number} {fate}" for fate, number in fates.most_common()))
    sys.exit(bool(fates["FAULT"]))


if __name__ == "__main__":
    main()
