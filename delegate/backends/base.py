"""What a backend provides."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from typing import NamedTuple

import numpy as np

from delegate.backends.families import target_of
from delegate.backends.uploads import Uploads
from delegate.codegen.kernel import Kernel
from delegate.codegen.render.opencl import render_program
from delegate.errors import DeviceError
from delegate.gpu_backend import BackendName
from delegate.graph import Array
from delegate.lowering.executable import Blob, Executable
from delegate.process import forking
from delegate.report import DeviceInfo, DeviceKind
from delegate.targets.target import Limits, Target

# Parts of device names, in lower case.
SOFTWARE_DRIVERS = (
    *("llvmpipe", "softpipe", "swrast", "swiftshader", "oclgrind", "basic render"),
    "fpga emulation",  # Intel's, which calls itself an accelerator
)
SLOW_GPUS = ("v3d", "videocore")  # the Raspberry Pi's
MAX_BUFFER_BYTES = 2**31 - 256  # kernels index with 32-bit integers
MAX_BINDINGS = 16  # well within the 256 bytes of arguments that every OpenCL device takes
LLVMPIPE_LOOP_ITERATIONS = 65_000


def describe(backend: BackendName, name: str, driver: str, kind: DeviceKind) -> DeviceInfo:
    software = kind is DeviceKind.CPU or any(part in name.lower() for part in SOFTWARE_DRIVERS)
    kind = DeviceKind.CPU if software else kind
    slow = software or any(part in name.lower() for part in SLOW_GPUS)
    return DeviceInfo(backend, name.strip(), " ".join(driver.split()), kind, software, slow)


def shader_target(info: DeviceInfo, limits: Limits) -> Target:
    if "llvmpipe" in info.name:
        limits = replace(limits, loop_iterations=LLVMPIPE_LOOP_ITERATIONS)
    return target_of(info, limits)


class Device:
    def __init__(self, info: DeviceInfo) -> None:
        self.info = info

    def open(self) -> None:
        """Makes the device ready, or raises. It may be called many times."""


class Program(ABC):
    """An executable, loaded and with its memory allocated."""

    rebuilt_code: Sequence[Blob] | None = None  # to cache, if the executable's own was stale
    skips_empty_arrays = False  # whether `run` passes over an output for which it gets one

    def __init__(self, executable: Executable) -> None:
        self.inputs, self.outputs = executable.inputs, executable.outputs
        self.step_count = len(executable.steps)

    @abstractmethod
    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], steps: range) -> None:
        """Copies in, launches the steps, copies out and waits.

        Either list may be empty, unless the executable has lent buffers.
        """

    def warm_up(self) -> None:
        """Drivers finish compiling at the first launch, which must not fall inside invoke().

        A backend may launch just one step of each kernel, so kernels must be safe on any data.
        """
        self.run(*self.blank_ends(), range(self.step_count))

    def blank_ends(self) -> tuple[list[Array], list[Array]]:
        inputs = [np.zeros(place.nbytes, np.uint8) for place in self.inputs]
        return inputs, [np.empty(place.nbytes, np.uint8) for place in self.outputs]

    @contextmanager
    def released_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.release()
            raise

    @abstractmethod
    def release(self) -> None:
        """Frees the device's memory. The garbage collector may call this from any thread."""


class EndType(Enum):
    """What the caller's memory for an input or an output holds."""

    STORED = "the elements as kernels store them"
    INT64 = "integers that kernels store in 32 bits"
    FINITE = "floats, of which none may be infinite or NaN"


class NativeCall(NamedTuple):
    """`function(argument)` runs a program with no Python, and gives zero if it has answered.

    Otherwise it has changed no input, and running the program from Python deals with the cause.
    """

    function: int
    argument: int
    slots: Sequence[int]  # the words that take the address of each input, and then each output
    memory: object  # that the addresses point into


class NativeProgram(Program):
    """One that follows an executable's jumps by itself, and that native code can call."""

    @abstractmethod
    def run_whole(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """After a failure, only the status is copied out."""

    @abstractmethod
    def native_call(self, types: Sequence[EndType]) -> NativeCall:
        """There is a type for each input and then each output, less the status."""


class KernelDevice(Device, ABC):
    """A device that runs generated kernels."""

    target: Target  # known once the device is open
    shares_host_memory = False
    runs_natively = False  # whether it loads NativePrograms
    source_suffix = ".cl"

    def __init__(self, info: DeviceInfo) -> None:
        super().__init__(info)
        self._process, self._started, self._starting = os.getpid(), False, forking.renewed_lock()
        self.uploads = Uploads()

    def open(self) -> None:
        self.check_process()
        with self._starting:
            if not self._started:
                self.start()
                self._started = True

    def start(self) -> None:
        """Creates the context that then serves the whole process."""

    @property
    def identity(self) -> str:
        """Whatever compiled code depends on, besides the target."""
        return repr(self.info)

    def target_for(self, threads: int) -> Target:
        return self.target

    def generated_source(self, kernels: Sequence[Kernel]) -> tuple[list[str], list[int]]:
        """The texts that `compile` starts from, and the number of each kernel's function.

        Another package's language is not known, so its kernels are shown as OpenCL C.
        """
        source, functions = render_program(kernels)
        return [source], functions

    def anticipate(self, kernel: Kernel) -> None:
        """May start on a kernel that `compile` will be given, while others are still built."""

    @abstractmethod
    def compile(self, kernels: Sequence[Kernel]) -> tuple[Sequence[Blob], list[int]]:
        """Code that `load` takes, and the number of each kernel's function in it."""

    @abstractmethod
    def load(self, executable: Executable, threads: int) -> Program: ...

    def check_process(self) -> None:
        """A driver's threads do not survive fork(), so calling it in the child would hang."""
        if os.getpid() != self._process:
            raise DeviceError("its driver cannot be used after fork(); start processes with spawn")
