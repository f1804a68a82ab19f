"""Runs models through whichever stock interpreter is installed."""

import importlib
import importlib.util
import statistics
import time
from collections.abc import Sequence
from typing import Any

import click
import numpy as np

from delegate.graph import Array

PACKAGES = ("ai_edge_litert", "tflite_runtime")
TIMED_SECONDS = 0.5
FEWEST_TIMED_RUNS = 3


def load(content: bytes, threads: int, delegates: Sequence[Any] = (), xnnpack: bool = True) -> Any:
    package = next(filter(importlib.util.find_spec, PACKAGES), None)
    if package is None:
        raise click.ClickException("no interpreter is installed: pip install ai-edge-litert")
    module = importlib.import_module(f"{package}.interpreter")
    resolvers = module.OpResolverType
    resolver = resolvers.AUTO if xnnpack else resolvers.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = module.Interpreter(
        model_content=content,
        experimental_delegates=list(delegates),
        experimental_op_resolver_type=resolver,
        num_threads=threads,
    )
    interpreter.allocate_tensors()
    return interpreter


def seeded_inputs(interpreter: Any, seed: int = 0) -> list[Array]:
    random, inputs = np.random.default_rng(seed), []
    for detail in interpreter.get_input_details():
        dtype, unit = np.dtype(detail["dtype"]), random.random(tuple(detail["shape"]))
        if dtype.kind in "iu" and dtype.itemsize < 4:
            unit = np.iinfo(dtype).min + unit * 256**dtype.itemsize
        elif dtype.kind != "f":
            unit = np.floor(unit * 2)  # a flag, or an index that any table has
        inputs.append(np.asarray(unit).astype(dtype))
    return inputs


def infer(interpreter: Any, inputs: Sequence[Array]) -> list[Array]:
    for detail, value in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(detail["index"], value)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


def median_milliseconds(interpreter: Any, inputs: Sequence[Array]) -> float:
    times: list[float] = []
    while len(times) < FEWEST_TIMED_RUNS or sum(times) < TIMED_SECONDS:
        start = time.perf_counter()
        infer(interpreter, inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3
