"""`python -m tools.scaling`: start-up time, peak memory, and growth with batch and graph size."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import numpy as np

from delegate import DeviceInfo, Options, get_backend, load_delegate
from delegate.backends.base import KernelDevice
from delegate.compiler.compile import CompileOptions, compile
from delegate.measuring import interpreters
from delegate.measuring.interpreters import read_model
from delegate.measuring.partitions import read_partitions
from delegate.measuring.timing import call_of, time_in_turns
from delegate.modelbuilder import ModelBuilder
from delegate.modelbuilder.mobilenet import build_mobilenet
from delegate.process.cores import core_count
from delegate.runtime.executors.compiling import emitter_of
from tools.measurement import model_files

CACHES = "DELEGATE_CACHE_DIR", "POCL_CACHE_DIR", "MESA_SHADER_CACHE_DIR", "XDG_CACHE_HOME"
BINDINGS = {"cpu": "llvmlite.binding", "opencl": "pyopencl", "opengl": "moderngl", "vulkan": "wgpu"}
GROWTH = 10

backend_flag = click.option("--backend", type=click.Choice(list(BINDINGS)), default="cpu")
paths_argument = click.argument("paths", nargs=-1, type=click.Path(exists=True, path_type=Path))


@click.group(help=f"{__doc__} Linux only.")
def main() -> None:
    pass


def _in_new_process(caches: str, function: Callable[..., Any], *arguments: Any) -> Any:
    with (
        patch.dict(os.environ, dict.fromkeys(CACHES, caches)),
        multiprocessing.get_context("spawn").Pool(1) as pool,
    ):
        return pool.apply(function, arguments)


def _first_answer(content: bytes, backend: str | None) -> float:
    interpreters.stock_module()
    start = time.perf_counter()
    delegates = [load_delegate(Options(backend=backend))] if backend else []
    interpreter = interpreters.load(content, core_count(), delegates)
    interpreters.infer(interpreter, interpreters.seeded_inputs(interpreter.get_input_details()))
    return time.perf_counter() - start


def _peak_above_imports(content: bytes, backend: str | None) -> float:
    def megabytes(field: str) -> float:
        return int(Path("/proc/self/status").read_text().partition(field)[2].split()[0]) / 1e3

    interpreters.stock_module()
    __import__(BINDINGS[backend] if backend else "numpy")
    before = megabytes("VmRSS:")
    _first_answer(content, backend)
    return megabytes("VmHWM:") - before


@main.command()
@paths_argument
@backend_flag
def start(paths: tuple[Path, ...], backend: str) -> None:
    """From create() to the first answer in a new process, with every cache empty and then warm."""
    for path in model_files(paths):
        content = read_model(path)
        with tempfile.TemporaryDirectory() as caches:
            cold, warm = (_in_new_process(caches, _first_answer, content, backend) for _ in "12")
            ours, stock = (
                _in_new_process(caches, _peak_above_imports, content, each)
                for each in (backend, None)
            )
        times = f"cold {cold:.2f} s, warm {warm:.2f} s"
        print(f"{path.name}: {times}; peak {ours:.0f} MB, stock {stock:.0f} MB")


def _activation_bytes(content: bytes, shapes: list[tuple[int, ...]], info: DeviceInfo) -> int:
    """The size of the buffers that hold no constants, in a model's executables for a device."""
    device = next(x for x in get_backend(info.backend).all_devices() if x.info == info)
    assert isinstance(device, KernelDevice)
    total, options = 0, CompileOptions(emitter=emitter_of(device))
    for partition in read_partitions(content, shapes=shapes):
        executable = compile(partition.graph, device.target_for(core_count()), options)
        total += sum(executable.buffer_sizes) - sum(at.nbytes for at, _ in executable.constants)
    return total


@main.command()
@paths_argument
@backend_flag
def batch(paths: tuple[Path, ...], backend: str) -> None:
    """How time and activation memory grow at ten times the batch, in models that allow one."""
    models = {x.name: read_model(x) for x in model_files(paths)} or {"built-in": build_mobilenet()}
    for name, content in models.items():
        calls, memory = [], []
        for factor in (1, GROWTH):
            inputs = interpreters.seeded_inputs(interpreters.parse(content).get_input_details())
            inputs = [np.concatenate([value] * factor) for value in inputs]
            shapes, gpu = (
                [x.shape for x in inputs],
                load_delegate({"backend": backend, "cache_allowed": False}),
            )
            for delegates in ([gpu], []):
                interpreter = interpreters.load(content, core_count(), delegates, shapes=shapes)
                calls.append(call_of(interpreter, inputs))
            memory.append(_activation_bytes(content, shapes, gpu.report.device))
        ours, stock, ours_grown, stock_grown = (x.median_ms for x in time_in_turns(calls, 1.5))
        times = f"our time {ours_grown / ours:.1f}, XNNPACK's {stock_grown / stock:.1f}"
        print(f"{name}: {times}, activation memory {memory[1] / memory[0]:.2f}")


def _chain(count: int) -> bytes:
    model, random = ModelBuilder(), np.random.default_rng(0)
    x = model.input((1, 8, 8, 8))
    while len(model.nodes) < count:
        weights = random.normal(0, 0.1, (8, 3, 3, 8)).astype(np.float32)
        x = model.op("ADD", x, model.op("CONV_2D", x, weights, weights[0, 0, 0]))
        x = model.op("MAX_POOL_2D", model.op("TANH", x), filter=2)
    model.output(x)
    return model.build()


@main.command()
@backend_flag
def nodes(backend: str) -> None:
    """The time to the first answer of 500 nodes and of 5,000, with every cache empty."""
    times = []
    for count in (500, 500 * GROWTH):
        with tempfile.TemporaryDirectory() as caches:
            times.append(_in_new_process(caches, _first_answer, _chain(count), backend))
    print(f"{times[0]:.2f} s and {times[1]:.2f} s: {times[1] / times[0]:.1f} times as long")


if __name__ == "__main__":
    main()
