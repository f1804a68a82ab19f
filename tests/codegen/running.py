"""Runs one formula as a kernel."""

import numpy as np

from delegate import get_backend
from delegate.compiler.compile import CompileOptions, link
from delegate.compiler.lower import lower_kernels
from delegate.graph import Tensor
from delegate.runtime.executors.compiling import emitter_of


def run_kernel(backend, build, data, result_shape):
    """`build` takes the kernel, its input and its output, which has the input's type."""

    def add(lowering, source, result):
        with lowering.kernel() as k:
            build(k, source, result)

    return run_kernels(backend, add, data, result_shape)


def run_kernels(backend, add, data, result_shape):
    """`add` takes the lowering, the input and the output, and builds any number of kernels."""
    device, dtype = get_backend(backend).all_devices()[0], data.dtype.name
    plan = lower_kernels(device.target, Tensor(dtype, data.shape), Tensor(dtype, result_shape), add)
    executable = link(plan, device.target, CompileOptions(emitter=emitter_of(device)))
    program, got = device.load(executable, 1), np.empty(result_shape, dtype)
    program.run([data], [got], range(program.step_count))
    program.release()
    return got
