"""What the guards of all hosts share: one model's delegate, and what is said of it."""

import os
import weakref
from collections.abc import Callable
from typing import NamedTuple

from delegate.gpu_backend import GpuBackend
from delegate.installing.recipe import AddedDelegate
from delegate.installing.verdicts import SpeedVerdicts
from delegate.report import Report, devices_in_use

# What a native object raises, and what reading its model again does.
FAILURES = (MemoryError, OSError, RuntimeError, ValueError)


class Voice(NamedTuple):
    """Where an installer's lines go."""

    say: Callable[[str, Report | None], None]
    warn: Callable[[str], None]  # of a cause for using the stock interpreter


class Announcement:
    """The one line that says what has become of an interpreter.

    It waits until the device is certain, as AUTO may choose until its first answer.
    """

    def __init__(self, gpu: AddedDelegate, voice: Voice) -> None:
        self.gpu, self._say = gpu, voice.say
        self.is_due, self._process = True, os.getpid()
        self._has_choice = not (gpu.options.forces_backend or gpu.report.backend is GpuBackend.CPU)

    def make_if_certain(self) -> None:
        if self.is_due:
            report = self.gpu.report
            is_ready = self.gpu.options.forces_backend or devices_in_use(report)
            if not report.partitions or (is_ready and not self._has_choice):
                self.make()

    def make_at_end(self) -> None:
        """Says the line for an interpreter that has never run.

        A forked child leaves that to its parent.
        """
        if os.getpid() == self._process:
            self.make(has_run=False)

    def make(self, has_run: bool = True) -> None:
        if not self.is_due:
            return
        self.is_due, report = False, self.gpu.report
        total = sum(subgraph.node_count for subgraph in report.subgraphs)
        devices = devices_in_use(report)
        if not devices and (self.gpu.options.forces_backend or (has_run and report.partitions)):
            devices = [(report.backend, report.device.name)]
        places = " and ".join(
            name if backend is GpuBackend.CPU else f"{name} through {backend}"
            for backend, name in devices
        )
        where = f" on {places}" if places else ", never run" * bool(report.partitions)
        self._say(f"{total - len(report.left)} of {total} nodes{where}", report)

    def replace_with(self, text: str | None) -> None:
        if self.is_due and text:
            self._say(text, None)
        self.is_due = False


class Attendant:
    """The base of a guard, which looks after a model that has been given the delegate."""

    def __init__(self, gpu: AddedDelegate, verdicts: SpeedVerdicts | None, voice: Voice) -> None:
        """With `verdicts`, the first call decides whether the delegate stays."""
        self.gpu, self.is_delegated = gpu, True
        self._verdicts, self._warn, self._has_run = verdicts, voice.warn, False
        self._line = Announcement(gpu, voice)
        weakref.finalize(self, self._line.make_at_end)

    @property
    def _may_fall_back(self) -> bool:
        """A stock model would answer as if the earlier calls had not been made."""
        return self.is_delegated and not (self._has_run and self.gpu.has_state)

    def _note_preparation(self) -> None:
        if not self.gpu.report.partitions:  # there is nothing to time
            self._verdicts = None
        if not self._verdicts:
            self._line.make_if_certain()

    def _note_answer(self) -> None:
        self._has_run = True
        self._line.make()

    def _drop_delegate(self, line: str | None = None) -> None:
        self.is_delegated, self._verdicts = False, None
        self.gpu.close()
        self._line.replace_with(line)


def cause_of(error: Exception) -> str:
    """An error's text.

    Only text is kept, as an exception's frames would keep the program's views alive.
    """
    return str(error) or repr(error)
