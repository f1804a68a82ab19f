"""The fast path resizes by itself. A stand-in for the session runs executables built by hand."""

import numpy as np
import pytest

from delegate import Options
from delegate.backends.base import IoType
from delegate.backends.cpu.program import CompiledProgram
from delegate.errors import require
from delegate.executable import spans_of
from delegate.executable.formulas import Operator
from delegate.executable.sizing import Sizing
from delegate.modelbuilder import ModelBuilder
from delegate.runtime.runtime import Claimer
from delegate.runtime.session import NativeRoute
from delegate.tflite.bridge import create_native_delegate
from tests.resizable import LONGEST, adding_turns, growing_squares
from tests.support import infer, load
from tests.tflite.test_fast_path import our_frames_in


class StandIn(Claimer):
    """A delegate that is also its one session."""

    def __init__(self, executable):
        super().__init__(Options())
        operators = {each.operator for each in executable.formulas}
        self.needs_input_values = Operator.ELEMENT in operators
        self.has_late_outputs = Operator.STATE in operators
        self.executable, self.sizing, self.program = executable, Sizing(executable), None

    def _get_native_delegate_pointer(self):
        return create_native_delegate(self)

    def open_session(self, subgraph, claim, subset, graph, threads):
        self.graph = graph
        return self

    def prepare(self, shapes, values=()):
        require(self.sizing.start(shapes, dict(enumerate(values))), "it is refused")
        sized = self.sizing.sized()
        self.output_shapes = [each.shape for each in sized.output_tensors]
        self.program = self.program or CompiledProgram(sized, 2)
        self.program.resize(sized)

    def compile(self):
        call = self.program.native_call([IoType.STORED] * 2, self.executable)
        self.fast_path.open(NativeRoute(call, dict(enumerate(call.slots)), {}, {}))

    def run(self, inputs, outputs, may_compile):
        if self.has_late_outputs:
            outputs[0] = np.arange(inputs[0][0], dtype=np.int32) ** 2
        else:
            status, (steps,) = np.zeros(1, np.int32), spans_of(self.sizing.sized().blocks)
            self.program.run([*inputs, status], [*outputs, status], steps)
            require(not status[0], f"a length of {len(inputs[0])} is unlucky")
        self.compile()

    def close(self):
        self.fast_path.close()


def interpreter_for(executable):
    model, stand_in = ModelBuilder(), StandIn(executable)
    model.output(model.op("NEG", model.input((1,), "int32")))
    return load(model, stand_in)


def resize_and_call(subject, x):
    """Returns the answer, and whether any of our Python ran."""

    def work():
        subject.resize_tensor_input(0, x.shape)
        subject.allocate_tensors()
        subject.set_tensor(0, x)
        subject.invoke()

    frames = our_frames_in(work)
    (output,) = subject.get_output_details()
    # The interpreter refuses to read a dynamic tensor that has shrunk to nothing.
    answer = subject.get_tensor(output["index"]).tolist() if output["shape"].all() else []
    return answer, bool(frames)


def test_a_resize_and_its_call_need_python_only_to_fail():
    subject = interpreter_for(adding_turns())
    for length, error in [(13, "13 is unlucky"), (LONGEST + 1, "refused")]:
        for x in (np.arange(n, dtype=np.int32) for n in (3, 700, 700, 0, 2)):
            assert resize_and_call(subject, x) == ((x + x.sum()).tolist(), False)
        with pytest.raises(RuntimeError, match=error):
            resize_and_call(subject, np.zeros(length, np.int32))


def test_a_loop_outgrows_its_room_and_then_sizes_its_output():
    subject = interpreter_for(growing_squares())
    assert infer(subject, [np.int32([3])])[0].tolist() == [0, 1, 4]
    for count in (2, 1000, 0, 7, 7, LONGEST + 2, 5):
        wanted = [n * n for n in range(count)], count > LONGEST
        assert resize_and_call(subject, np.int32([count])) == wanted
