"""What a backend provides: devices, and the programs that they load."""

import os
import re
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from delegate.codegen.kernel import Kernel
from delegate.errors import DeviceError
from delegate.executable import Executable
from delegate.executable.weights import Blob
from delegate.gpu_backend import BackendName
from delegate.graph import Array
from delegate.process import forking
from delegate.process.memory import PAGE, aligned_bytes, immortal
from delegate.report import DeviceInfo, DeviceKind
from delegate.targets.target import Target


@dataclass(eq=False)
class Upload:
    """Weights in a device's buffer, which is freed when the last program drops them."""

    buffer: Any


class Uploads:
    """Keeps one copy of each set of weights on a device, however many programs read it."""

    def __init__(self) -> None:
        self._live: weakref.WeakValueDictionary[str, Upload] = weakref.WeakValueDictionary()

    def of(
        self, executable: Executable, upload: Callable[[Blob], Any], free: Callable[[Any], object]
    ) -> dict[int, Upload]:
        """Returns an executable's shared weights, by buffer. `free` may run on any thread."""
        found = {}
        contents = {place.buffer: content for place, content in executable.constants}
        for buffer, digest in executable.digests.items():
            if (each := self._live.get(digest)) is None:
                each = self._live[digest] = Upload(upload(contents[buffer]))
                weakref.finalize(each, free, each.buffer).atexit = False
            found[buffer] = each
        return found


# Parts of device names, in lower case.
SOFTWARE_DRIVERS = (
    *("llvmpipe", "softpipe", "swrast", "swiftshader", "oclgrind", "basic render"),
    "fpga emulation",  # Intel's, which calls itself an accelerator
)
SLOW_GPUS = ("v3d", "videocore")  # the Raspberry Pi's


def describe(backend: BackendName, name: str, driver: str, kind: DeviceKind) -> DeviceInfo:
    software = kind is DeviceKind.CPU or any(part in name.lower() for part in SOFTWARE_DRIVERS)
    kind = DeviceKind.CPU if software else kind
    slow = software or any(part in name.lower() for part in SLOW_GPUS)
    return DeviceInfo(backend, name.strip(), " ".join(driver.split()), kind, software, slow)


class Device:
    def __init__(self, info: DeviceInfo) -> None:
        self.info = info

    def open(self) -> None:
        """Makes the device ready, or raises. It may be called many times."""


class Program(ABC):
    """An executable, loaded and with its memory allocated."""

    driver_binary: Blob = b""  # for the cache, if the driver has just compiled the source

    def __init__(self, executable: Executable) -> None:
        self.inputs, self.outputs = executable.inputs, executable.outputs
        self.step_count = len(executable.steps)

    @abstractmethod
    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], steps: range) -> None:
        """Copies in, launches the steps, copies out and waits.

        An array of size zero is passed over. Either list may be empty, unless the executable has
        zero-copy buffers.
        """

    def resize(self, sized: Executable) -> None:
        """Takes other sizes for the same code and constants, if its device `resizes`.

        Both executables are what `Sizing.sized` makes of one resizable executable. No buffer
        shrinks, and what the buffers hold is kept unless one has to grow.
        """
        raise DeviceError(f"{type(self).__name__} has no resize method")

    def warm_up(self) -> None:
        """Launches the kernels once, so that a driver finishes compiling before the first invoke().

        A backend may launch just one step of each kernel, so kernels must be safe on any data.
        """
        self.run(*self.blank_arrays(), range(self.step_count))

    def blank_arrays(self) -> tuple[list[Array], list[Array]]:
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


class IoType(Enum):
    """What the caller's memory for an input or an output holds."""

    STORED = "the elements as kernels store them"
    FINITE = "floats, of which none may be infinite or NaN"


# The address that kernels are given for a zero-copy buffer whose tensor is empty.
SPARE_PAGE: int = immortal(aligned_bytes(PAGE)).ctypes.data


class Ports(NamedTuple):
    """The address of the Port through which a resizable call has each tensor's shape."""

    inputs: Sequence[int]
    outputs: Sequence[int]


class NativeCall(NamedTuple):
    """A native call of a program: `function(argument)` gives zero if it has answered.

    Otherwise it has changed no input, and running the program from Python deals with the cause.
    """

    function: int
    argument: int
    slots: Sequence[int]  # the words that take the address of each input, and then each output
    memory: object  # that the addresses point into
    find_in_library: Callable[[str], int]  # gives the address of a runtime library's function
    ports: Ports | None = None  # if it takes many shapes. Its argument is then a Resizer.


class NativeProgram(Program):
    """A program that follows an executable's jumps by itself, and that native code can call."""

    @property
    @abstractmethod
    def scratch_bytes(self) -> int:
        """The present size of the buffers that hold no constants and are not the caller's."""

    @abstractmethod
    def run_whole(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Runs every block. After a failure, only the status is copied out."""

    @abstractmethod
    def native_call(
        self, types: Sequence[IoType], resizable: Executable | None = None
    ) -> NativeCall:
        """Prepares a native call, given the type of each input and then of each output.

        Given the resizable executable that the program was sized from, the call takes any shapes
        that its guards admit. It shares the program's buffers, and changes no other size.
        """


class KernelDevice(Device, ABC):
    """A device that runs generated kernels."""

    target: Target  # known once the device is open
    resizes = False  # whether its programs have `resize`, and pass over a step with no threads
    shares_host_memory = False
    binds_any_address = False  # zero-copy holds even for memory that is unaligned or read-only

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
        """Text that covers whatever compiled code depends on, besides the target."""
        return repr(self.info)

    def target_for(self, threads: int) -> Target:
        return self.target

    def compile(self, kernels: Sequence[Kernel]) -> tuple[Sequence[Blob], list[int]]:
        """Returns the code that `load` takes, and the number of each kernel's function in it.

        Only a device whose target names no platform is asked, as another package's is.
        """
        raise DeviceError(f"{type(self).__name__} has no compile method")

    @abstractmethod
    def load(self, executable: Executable, threads: int) -> Program: ...

    def check_platform(self, executable: Executable) -> None:
        """Raises if the executable was compiled for another kind of device."""
        wanted, own = executable.platform, str(self.target.platform or "")
        if not _runs(own, wanted):
            raise DeviceError(f"the executable is for {wanted or 'another device'}, not for {own}")

    def check_process(self) -> None:
        """Raises in a forked child, where the driver has no threads and a call would hang."""
        if os.getpid() != self._process:
            raise DeviceError("its driver cannot be used after fork(); start processes with spawn")


def _runs(own: str, wanted: str) -> bool:
    """Whether one platform runs another's code.

    A processor may have more features than are needed, and another vendor in its triple.
    """
    if "+" not in wanted:
        return own == wanted
    triples = [re.sub(r"-[^-]*", "", x.partition(" ")[0], count=1) for x in (own, wanted)]
    has, needs = (set(re.findall(r"\+[^,]+", each)) for each in (own, wanted))
    return triples[0] == triples[1] and needs <= has
