"""An executable on PoCL, with many steps in each launch."""

import itertools
import struct
from typing import Any

import numpy as np

from delegate.backends.opencl.driver import cl
from delegate.backends.opencl.program import OpenClProgram
from delegate.codegen import opencl_relay as relay
from delegate.codegen.builder import ceil_div
from delegate.executable import Executable


class RelayProgram(OpenClProgram):
    """codegen/opencl_relay.py describes the table and the counters."""

    @staticmethod
    def fits(executable: Executable) -> bool:
        items = sum(step.threads for step in executable.steps)  # the counters have 32 bits
        return len(executable.buffer_sizes) <= relay.MOST_BUFFERS and items < 1 << 22

    def _prepare_launches(self, executable: Executable, program: Any) -> None:
        steps, shares = executable.steps, self._device.target.schedule.workers
        self._starts = [0, *itertools.accumulate(ceil_div(x.threads, shares) for x in steps)]
        table = [0] * len(steps)
        for number, step in enumerate(steps):
            table[number] = len(table)
            table += [step.function, step.threads, *self._starts[number : number + 2]]
            table += [*(word for place in step.places for word in place[:2]), *step.arguments]
        self._first_counts = np.zeros((1 + shares, relay.LINE_WORDS), np.int32)
        for content in (np.array(table, np.int32), self._first_counts):
            memory = cl.Buffer(self._device.context, cl.mem_flags.READ_WRITE, content.nbytes)
            cl.enqueue_copy(self._queue, memory, content)
            self._buffers.append(memory)
        self._legs = relay.legs_of([step.function for step in steps])
        self._one_of_each = [leg.start for leg in self._legs]
        *own, table_buffer, counters = range(len(self._buffers))
        buffers = [*own, *[table_buffer] * (relay.MOST_BUFFERS + 1 - len(own)), counters]
        for number in range(len(self._legs)):
            function = cl.Kernel(program, f"relay{number}")
            for position, buffer in enumerate(buffers):
                self._bind(function, position, buffer)
            self._launches.append((function, (shares * relay.GROUPS_PER_SHARE,), (1,)))

    def _enqueue(self, steps: range) -> list[Any]:
        counts, queue = self._first_counts, self._queue
        counts[:, 0] = self._starts[steps.start]
        counts[0] *= len(counts) - 1
        reset = cl.enqueue_copy(queue, self._buffers[-1], counts, is_blocking=False)
        for leg, launch in zip(self._legs, self._launches, strict=True):
            ends = max(leg.start, steps.start), min(leg.stop, steps.stop)
            if ends[0] < ends[1]:
                for position, end in enumerate(ends, relay.MOST_BUFFERS + 2):
                    launch[0].set_arg(position, struct.pack("i", end))
                cl.enqueue_nd_range_kernel(queue, *launch)
        return [reset]
