"""What a program has done with its interpreter, so as to bring another to the same point."""

from typing import Any

import numpy as np

from delegate.installing.outputs import TensorId
from delegate.installing.recipe import Native
from delegate.process import interrupts

# Only the first calls' inputs are copied, so that a long run pays nothing.
RECORDED_CALLS, RECORDED_BYTES = 256, 1 << 24

Step = tuple[str, tuple[Any, ...]]  # a method of the native interpreter, and its arguments


class History:
    """A record of a program's resizes, writes and calls, which another interpreter can replay."""

    def __init__(self, inputs: set[TensorId], has_state: bool) -> None:
        self.allocated: dict[int, tuple[int, ...]] = {}  # by subgraph, with the call's arguments
        self._inputs, self._has_state = inputs, has_state
        self._shapes: dict[TensorId, Any] = {}
        self._written: set[TensorId] = set()
        self._calls_left, self._bytes_left = RECORDED_CALLS, RECORDED_BYTES
        # A model with state has to repeat every step. None means that some were not recorded.
        self._steps: list[Step] | None = [] if has_state else None
        # Any other repeats each subgraph's latest call. None means that its inputs were not copied.
        self._latest: dict[int, list[Step] | None] = {}
        self._overwritten: set[int] = set()  # subgraphs with an input that is newer than that call

    def note_resize(self, index: int, subgraph: int, before: Any, shape: Any) -> None:
        if not np.array_equal(before, shape):
            self._shapes[index, subgraph] = shape
            self.allocated.pop(subgraph, None)
            self._latest.pop(subgraph, None)
            self._record(("ResizeInputTensor", (index, shape, False, subgraph)))

    def note_allocation(self, arguments: tuple[int, ...]) -> None:
        if (subgraph := arguments[0] if arguments else 0) not in self.allocated:
            self.allocated[subgraph] = arguments
            self._record(("AllocateTensors", arguments))

    def note_write(self, tensor: TensorId) -> None:
        self._written.add(tensor)
        if tensor in self._inputs:
            self._overwritten.add(tensor[1])

    def note_reset(self) -> None:
        self._record(("ResetVariableTensors", ()))

    def note_call(self, native: Native, subgraph: int) -> None:
        """Records a call and its inputs.

        It comes before the call, which may change a variable that the program has set.
        """
        self._overwritten.discard(subgraph)
        self._latest[subgraph] = None
        if self._calls_left > 0 and (inputs := self._copy_inputs(native, subgraph)) is not None:
            self._latest[subgraph] = inputs
            self._record(*inputs, ("Invoke", (subgraph,)))
        else:
            self._steps = None

    def note_failure(self, subgraph: int) -> None:
        """Forgets what a failed call has made unrepeatable, as nobody knows how far it got."""
        self._latest.pop(subgraph, None)
        self._steps = None

    def can_replay(self, skipping: int | None = None) -> bool:
        if self._has_state:
            return self._steps is not None
        uncopied = {subgraph for subgraph, inputs in self._latest.items() if inputs is None}
        return (uncopied & self._overwritten) <= {skipping}

    def restore(self, native: Native, original: Native) -> Native:
        """Gives a new interpreter the original's shapes and inputs, and runs nothing."""
        for (index, subgraph), shape in self._shapes.items():
            native.ResizeInputTensor(index, shape, False, subgraph)
        for arguments in self.allocated.values():
            native.AllocateTensors(*arguments)
        self._transfer(native, original)
        return native

    def replay(self, native: Native, original: Native, skipping: int | None = None) -> Native:
        """Gives a new interpreter the original's shapes, inputs, state and results.

        It skips a subgraph that is to run next.
        """
        assert self.can_replay(skipping)
        if self._steps is not None:
            _perform(native, self._steps)
        else:
            self.restore(native, original)
            for subgraph, inputs in self._latest.items():
                if subgraph != skipping:
                    _perform(native, [*(inputs or ()), ("Invoke", (subgraph,))])
        self._transfer(native, original)
        return native

    def _record(self, *steps: Step) -> None:
        self._calls_left -= 1
        if self._steps is not None and self._calls_left >= 0:
            self._steps += steps
        else:
            self._steps = None

    def _copy_inputs(self, native: Native, subgraph: int) -> list[Step] | None:
        steps: list[Step] = []
        for index in [index for index, owner in self._written if owner == subgraph]:
            with interrupts.suppress(ValueError):  # a resize has emptied it
                value = native.GetTensor(index, subgraph)
                steps.append(("SetTensor", (index, value, subgraph)))
                self._bytes_left -= value.nbytes
            if self._bytes_left < 0:
                self._calls_left = 0
                return None
        return steps

    def _transfer(self, native: Native, original: Native) -> None:
        for index, subgraph in self._written:
            with interrupts.suppress(ValueError):  # a resize has emptied it, or it is an output
                native.SetTensor(index, original.GetTensor(index, subgraph), subgraph)


def _perform(native: Native, steps: list[Step]) -> None:
    for name, arguments in steps:
        getattr(native, name)(*arguments)
