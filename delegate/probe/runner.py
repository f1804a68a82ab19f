"""Runs one of the probe's classes on devices, checks the answer, and times it."""

import logging
import math
import statistics
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from delegate.backends import registry
from delegate.backends.base import Device, KernelDevice, Program
from delegate.backends.probing import KernelClass, KernelPanel, ProbeRow
from delegate.compiler.compile import CompileOptions, link
from delegate.compiler.lower import lower_kernels
from delegate.errors import DeviceError
from delegate.gpu_backend import GpuBackend
from delegate.graph import Array, Tensor
from delegate.lowering.plan import Allocation, Plan
from delegate.probe.problems import PROBLEMS, Problem
from delegate.process import interrupts
from delegate.process.cores import core_count
from delegate.runtime.executors.compiling import emitter_of
from delegate.runtime.executors.profiling import repeat_timed

log = logging.getLogger(__name__)

SECONDS_EACH = 0.1
UPLOAD_BYTES = 1 << 24


def probe_backends(
    backends: Iterable[registry.Backend], kernel_class: KernelClass, panel: KernelPanel
) -> list[ProbeRow]:
    """The rows of several backends, scored against each other, and the fastest first."""
    return _scored([row for each in backends for row in each.probe_class(kernel_class, panel)])


def probe_backend(
    backend: registry.Backend, kernel_class: KernelClass, panel: KernelPanel
) -> list[ProbeRow]:
    if not backend.available():
        return []
    problem = PROBLEMS[kernel_class](panel)
    want, rows = problem.answer(problem.data.astype(np.float64)), []
    for device in backend.all_devices():
        try:
            rows.append(_measure(device, problem, want))
        except Exception as error:  # one failing driver must not hide the others
            interrupts.reraise(error)
            log.warning("%s cannot run %s: %s", device.info, kernel_class, str(error))
        if rows and backend.name is GpuBackend.CPU:
            break  # its other device is NumPy on the same processor
    return _scored(rows)


def _scored(rows: list[ProbeRow]) -> list[ProbeRow]:
    rows = sorted(rows, key=lambda row: row.milliseconds)
    return [replace(row, rel_score=rows[0].milliseconds / row.milliseconds) for row in rows]


def _measure(device: Device, problem: Problem, want: Array) -> ProbeRow:
    device.open()
    info, upload = device.info, math.inf
    if not isinstance(device, KernelDevice):
        if info.backend is not GpuBackend.CPU:
            raise DeviceError("it runs no kernels")
        times = repeat_timed(lambda: problem.answer(problem.data), SECONDS_EACH)
    else:
        with ExitStack() as cleanup:
            times = _time_kernels(device, problem, want, cleanup)
            if info.backend is not GpuBackend.CPU:
                upload = _upload_rate(device, cleanup)
    seconds = statistics.median(times)
    gflops = problem.operations / seconds / 1e9
    return ProbeRow(info.name, info.kind, info.backend, seconds * 1e3, gflops, upload)


def _load(plan: Plan, device: KernelDevice, cleanup: ExitStack) -> Program:
    executable = link(plan, device.target, CompileOptions(emitter=emitter_of(device)))
    program = device.load(executable, core_count())
    cleanup.callback(program.release)
    return program


def _time_kernels(
    device: KernelDevice, problem: Problem, want: Array, cleanup: ExitStack
) -> list[float]:
    source = Tensor(problem.data.dtype.name, problem.data.shape)
    result = Tensor("float32", problem.result_shape)
    plan = lower_kernels(device.target_for(core_count()), source, result, problem.lower)
    plan.outputs += plan.inputs  # so that no launch reuses the data's memory
    program, got = _load(plan, device, cleanup), np.empty(result.shape, np.float32)
    steps = range(program.step_count)
    program.run([problem.data], [got], steps)
    if not np.allclose(got, want, rtol=0, atol=problem.tolerance * abs(want).max()):
        raise DeviceError(f"its answer is off by {abs(got - want).max():.3g}")
    return repeat_timed(lambda: program.run((), (), steps), SECONDS_EACH)


def _upload_rate(device: KernelDevice, cleanup: ExitStack) -> float:
    data = np.ones(min(UPLOAD_BYTES, device.target.limits.buffer_bytes), np.uint8)
    program = _load(
        Plan(inputs=[Allocation(data.nbytes)], outputs=[Allocation(0)]), device, cleanup
    )
    times = repeat_timed(lambda: program.run([data], (), range(0)), SECONDS_EACH / 2)
    return data.nbytes / statistics.median(times) / 1e9
