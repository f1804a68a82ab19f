"""Plain recurrent layers, whose state is the activation of one sum."""

from collections.abc import Callable

from delegate.errors import require
from delegate.graph import Array, Node, Tensor
from delegate.graph.params import RecurrentParams
from delegate.kernels.recurrent.step import TimeStep
from delegate.lowering.context import Lowering
from delegate.ops.base import FLOAT, Signature, check_type, register
from delegate.ops.recurrent.base import (
    HYBRID,
    Known,
    Recurrent,
    RecurrentCell,
    activate,
    check_activation,
    check_weights,
)

FORWARD, BACKWARD = 1, 5  # where a cell's weights, recurrent weights, bias and state start
AUXILIARY_INPUT, AUXILIARY_WEIGHTS = 9, (10, 11)


class RnnCell(RecurrentCell):
    def __init__(self, node: Node, source: Tensor, start: int) -> None:
        weights, recurrent, bias, state = map(node.input, range(start, start + 4))
        self.input_weights, self.recurrent_weights = [(source, [weights])], [recurrent]
        self.biases, self.states = [bias], (state,)
        self._activation = node.params_as(RecurrentParams).cell_activation

    @property
    def launches(self) -> int:
        return 1

    def check(self) -> None:
        check_activation(self._activation)
        check_weights([*self.recurrent_weights, *(x for _, (x,) in self.input_weights)], HYBRID)
        check_type(self.biases[0], FLOAT)

    def advance(
        self, input_sums: Array, state_sums: Array, states: list[Array], known: Known
    ) -> list[Array]:
        return [activate(self._activation, input_sums + state_sums)]

    def prepare(self, lowering: Lowering) -> Callable[[TimeStep], None]:
        def lower_step(step: TimeStep) -> None:
            with step.units(self.width) as units:
                from_input, from_state = step.sums(units, 0)
                step.emit(units, activate(self._activation, from_input + from_state))

        return lower_step


@register("UNIDIRECTIONAL_SEQUENCE_RNN")
class SequenceRnn(Recurrent):
    signature = Signature(FLOAT, (5, 5), state=(FORWARD + 3,))

    def cells(self, node: Node) -> list[RecurrentCell]:
        return [RnnCell(node, node.input(0), FORWARD)]


@register("RNN")
class Rnn(SequenceRnn):
    rank = 2


@register("BIDIRECTIONAL_SEQUENCE_RNN")
class BidirectionalRnn(Recurrent):
    signature = Signature(FLOAT, (9, 12), outputs=None, state=(FORWARD + 3, BACKWARD + 3))

    def check(self, node: Node) -> None:
        require(len(node.inputs) == 12, f"it cannot have {len(node.inputs)} inputs")
        super().check(node)
        forward, backward = self.cells(node)
        time_major = node.params_as(RecurrentParams).time_major
        hybrid = forward.recurrent_weights[0].dtype != "float32"
        require(
            not (hybrid and time_major),
            "it is hybrid and time-major, for which the stock kernel repeats the sequence",
        )
        require(
            time_major or backward.input_weights[0][0] is node.input(0),
            "its backward cell has an input of its own, which the stock kernel ignores "
            "unless it is time-major",
        )
        widths = {weights.shape[1:] for _, (weights,) in forward.input_weights}
        require(
            len(widths) == 1 or not (hybrid or time_major),
            "its two inputs differ in width, which the stock kernel gets wrong",
        )

    def cells(self, node: Node) -> list[RecurrentCell]:
        """Gives the forward and the backward cell.

        An auxiliary input with no weights of its own is the backward cell's only input.
        """
        source, crossed = node.input(0), any(map(node.optional, AUXILIARY_WEIGHTS))
        second = source if crossed else node.optional(AUXILIARY_INPUT) or source
        cells: list[RecurrentCell] = [
            RnnCell(node, source, FORWARD),
            RnnCell(node, second, BACKWARD),
        ]
        for cell, position in zip(cells, AUXILIARY_WEIGHTS if crossed else (), strict=False):
            cell.input_weights.append((node.input(AUXILIARY_INPUT), [node.input(position)]))
        return cells
