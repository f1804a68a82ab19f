"""Makes each step of a driver fail, and checks what the user gets.

python -m tools.faults --rounds 50
"""

import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import click
import numpy as np

from delegate import (
    Backend,
    BackendUnavailableError,
    GpuBackend,
    get_backend,
    list_backends,
    load_delegate,
)
from delegate.errors import DeviceError
from delegate.measuring import interpreters
from delegate.modelbuilder import ModelBuilder
from delegate.runtime.selection import TRIED_BY_UNSET

MESSAGE = "the driver's own words"
STEPS = ("context", "compile", "allocate", "launch", "read back")
RUNNING_STEPS = ("launch", "read back")

_OPENCL, _WGPU = "delegate.backends.opencl.driver:cl.", "wgpu.backends.wgpu_native._api:GPU"
_STREAM_CALLS = (
    "DevicePrimaryCtxRetain",
    "ModuleLoadData",
    "MemAlloc",
    "GraphLaunch",
    "MemcpyDtoHAsync",
)
# The function that fails at each step.
CALLS: dict[str, list[str]] = {
    "opencl": [
        _OPENCL + name
        for name in ("Context", "Program", "Buffer", "enqueue_nd_range_kernel", "enqueue_copy")
    ],
    "opengl": [
        "delegate.backends.opengl.egl:Context",
        *(
            f"delegate.backends.opengl:moderngl.{name}"
            for name in (
                "Context.compute_shader",
                "Context.buffer",
                "ComputeShader.run",
                "Buffer.read_into",
            )
        ),
    ],
    "vulkan": [
        _WGPU + name
        for name in (
            *("Adapter.request_device_sync", "Device.create_compute_pipeline"),
            *("Device.create_buffer", "Queue.submit", "Buffer.map_sync"),
        )
    ],
    "cpu": [  # it has no driver to launch or read back through
        "delegate.backends.cpu.device:CompiledDevice.start",
        "delegate.compiler.object_files:ObjectFiles.code_for",
        "delegate.backends.cpu.program:aligned_bytes",
    ],
    "cuda": ["delegate.backends.cuda:CudaDevice.call"] * len(STEPS),
    "rocm": ["delegate.backends.rocm:RocmDevice.call"] * len(STEPS),
}


def steps_of(backend: str) -> tuple[str, ...]:
    return STEPS[: len(CALLS[backend])]


def _failing(backend: str, step: str) -> AbstractContextManager[Any]:
    position = STEPS.index(step)
    path, _, name = CALLS[backend][position].replace(":", ".").rpartition(".")
    owner = pkgutil.resolve_name(path)
    real = getattr(owner, name)

    def fail(*arguments: Any, **keywords: Any) -> Any:
        other_call = (
            name == "call" and step != "context" and arguments[1] != _STREAM_CALLS[position]
        )
        upload = name == "enqueue_copy" and not isinstance(arguments[1], np.ndarray)
        if other_call or upload:
            return real(*arguments, **keywords)
        raise DeviceError(MESSAGE)

    return patch.object(owner, name, fail)


@contextmanager
def _only_gpu(backend: str, unstarted: bool) -> Iterator[None]:
    """Makes the backend the first choice, with only the CPU after it."""
    chosen = get_backend(backend)
    with ExitStack() as patches:
        # AUTO then tries the GPU on the smallest model.
        for limit in ("LAUNCH_WORK", "LAUNCH_SECONDS"):
            patches.enter_context(patch(f"delegate.runtime.placement.{limit}", 0))
        patches.enter_context(patch("delegate.runtime.cache._facts", {}))
        for other in list_backends():
            if other is not chosen and other.name is not GpuBackend.CPU:
                absent = BackendUnavailableError("hidden")
                patches.enter_context(patch.object(other, "all_devices", side_effect=absent))
        patches.enter_context(patch.object(Backend, "is_loaded", True))  # none is listed elsewhere
        for device in chosen.all_devices():
            patches.enter_context(patch.object(device, "info", replace(device.info, is_slow=False)))
        if unstarted:
            find = chosen.find_devices

            def find_fast() -> list[Any]:
                devices = find()
                for device in devices:
                    device.info = replace(device.info, is_slow=False)
                return devices

            patches.enter_context(patch.multiple(chosen, _found=None, find_devices=find_fast))
        yield


def _identity_model(backend: str, **options: Any) -> tuple[Any, Callable[[float], None]]:
    """A delegate, and a call that asserts the answer for one input."""
    model = ModelBuilder()
    model.output(model.op("MUL", model.op("SOFTMAX", model.input((64, 1))), model.inputs[0]))
    gpu = load_delegate({"backend": backend, "cache_allowed": False, **options})
    interpreter = interpreters.load(model.build(), delegates=[gpu], xnnpack=False)

    def answer(value: float) -> None:
        (got,) = interpreters.infer(interpreter, [np.full((64, 1), value, np.float32)])
        np.testing.assert_allclose(got, value, rtol=1e-5)

    return gpu, answer


@contextmanager
def _raising() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, BackendUnavailableError) as error:
        assert MESSAGE in str(error), error
    else:
        raise AssertionError("the failure did not reach the user")


def check_step(backend: str, step: str) -> None:
    """Raises AssertionError if the delegate breaks a promise."""
    _, answer = _identity_model(backend)
    answer(1)
    if step in RUNNING_STEPS:
        with _failing(backend, step), _raising():
            answer(2)
    with _only_gpu(backend, unstarted=step == "context"), _failing(backend, step):
        if (backend, step) != ("cpu", "context"):  # its second device would start
            with _raising():
                _identity_model(backend)[1](3)
        if backend == "cpu":  # only the NumPy references come after it
            if step != "context":
                with _raising():
                    _identity_model("auto")
            choices = []
        else:
            choices = ["auto", *["unset"] * (GpuBackend.parse(backend) in TRIED_BY_UNSET)]
        for choice in choices:
            gpu, fallback = _identity_model(choice)
            fallback(4)
            assert any(MESSAGE in attempt.reason for attempt in gpu.report.attempts), gpu.report
    answer(5)  # the driver has recovered, and so has the interpreter


@click.command(help=__doc__)
@click.option("--rounds", default=20)
def main(rounds: int) -> None:
    backends = [name for name in CALLS if get_backend(name).available()]
    for backend in backends:
        for step in steps_of(backend):
            for _ in range(rounds):
                check_step(backend, step)
            print(f"{backend}, {step}: {rounds} failures handled", flush=True)
    sys.exit(not backends)


if __name__ == "__main__":
    main()
