"""Resizable executables that are built by hand, on vectors of int32."""

from functools import cache

from delegate.backends.cpu.host import host_processor
from delegate.codegen.native import runtime_library
from delegate.codegen.native.builder import Function
from delegate.codegen.native.toolchain import compile_module
from delegate.executable import WHOLE_CALL, Block, Executable, Place, Repeat, Step, TensorInfo
from delegate.executable.formulas import Formula, Operator

LONGEST = 5000


def word(table, at):
    return (table + 8 * at).cell.load()


def add(f, table, item):
    """Adds the argument to an element of the first binding, and stores it in the second."""
    source, target = ((word(table, at) + item * 4).cell for at in (0, 1))
    target.store_int32(source.load_int32() + word(table, 2))


def put(f, table, _):
    """Stores the second argument at the position in the first."""
    (word(table, 0) + word(table, 1) * 4).cell.store_int32(word(table, 2))


KERNELS = (add, put)


@cache
def code():
    host, kernels = host_processor(), "\n".join(map(Function.define, KERNELS))
    library = runtime_library.source(host.architecture, is_resizable=True)
    return [compile_module(host, kernels)], compile_module(host, library)


class Sketch:
    def __init__(self):
        self.formulas = []
        self.zero, self.one, self.four = (self.CONSTANT(x) for x in (0, 1, 4))

    def __getattr__(self, operator):
        def append(*operands):
            self.formulas.append(Formula(Operator[operator], *operands))
            return len(self.formulas) - 1

        return append

    def step(self, kernel, threads, places, arguments):
        effort = self.MULTIPLY(threads, self.CONSTANT(100))
        return Step(KERNELS.index(kernel), threads, 1, effort, places, arguments)

    def finish(self, steps, inputs, outputs, dtype="int32", **fields):
        """Each input and output is a place and a shape, but the last is only the status's place."""

        def tensors(pairs, dtype):
            return [TensorInfo(-1, dtype, shape, (), (), 0, 1, "", b"") for _, shape in pairs[:-1]]

        plain = {"blocks": [Block(len(steps), 1)], "zero_copy_buffers": 0, "errors": {}}
        return Executable(
            platform="",
            code=code()[0],
            symbols=[each.__name__ for each in KERNELS],
            runtime_library=code()[1],
            steps=steps,
            constants=[],
            digests={},
            inputs=[*(place for place, _ in inputs[:-1]), inputs[-1]],
            outputs=[*(place for place, _ in outputs[:-1]), outputs[-1]],
            input_tensors=tensors(inputs, dtype),
            output_tensors=tensors(outputs, "int32"),
            range_flags={},
            float16=False,
            is_resizable=True,
            layers=[],
            formulas=self.formulas,
            **plain | fields,
        )


def adding_turns():
    """Adds `sum(range(len(x)))` to x, a turn at a time. A length of 13 is an error."""
    s = Sketch()
    length = s.EXTENT(0, 0)
    nbytes = s.MULTIPLY(length, s.four)
    x, y, sums = (Place(buffer, s.zero, nbytes) for buffer in range(3))
    status, beyond = Place(2, nbytes, s.four), s.ADD(length, s.CONSTANT(-13))
    is_thirteen = s.ADD(s.one, s.MULTIPLY(s.MULTIPLY(beyond, beyond), s.CONSTANT(-1)))
    steps = [s.step(add, length, pair, [s.zero]) for pair in ([x, sums], [sums, sums], [sums, y])]
    steps.append(s.step(put, is_thirteen, [status], [s.zero, s.one]))
    return s.finish(
        steps,
        [(x, (length,)), status],
        [(y, (length,)), status],
        buffer_sizes=[nbytes, nbytes, s.ADD(nbytes, s.four)],
        zero_copy_buffers=2,
        errors={0: "unlucky"},
        repeats=[Repeat(1, 2, length, [1])],
        guards=[(WHOLE_CALL, s.ADD(s.CONSTANT(LONGEST), s.MULTIPLY(length, s.CONSTANT(-1))))],
    )


def growing_squares():
    """Gives the first x[0] squares, from a loop that appends one at each turn."""
    s = Sketch()
    count, minus, start = s.ELEMENT(0, 0), s.CONSTANT(-1), s.CONSTANT(64)
    length, square = s.STATE(), s.STATE()
    longer, shortfall = s.ADD(length, s.one), s.MULTIPLY(length, minus)
    room = s.ROOM(s.MULTIPLY(longer, s.four))
    x, status = Place(0, s.zero, s.four), Place(0, s.four, s.four)
    y = Place(0, start, s.MULTIPLY(length, s.four))
    steps = [
        s.step(put, s.one, [status], [s.zero, s.MAXIMUM(s.ADD(count, shortfall), s.zero)]),
        s.step(put, s.one, [y], [length, square]),
    ]
    return s.finish(
        steps,
        [(x, (s.one,)), status],
        [(y, (length,)), status],
        blocks=[Block(1, 2, 0), Block(2, 0)],
        buffer_sizes=[s.ADD(start, room)],
        assignments=[(1, length, longer), (1, square, s.MULTIPLY(longer, longer))],
        guards=[(1, s.ADD(s.CONSTANT(LONGEST), shortfall))],
    )
