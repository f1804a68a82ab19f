"""The LSTM ops, which differ in where their inputs lie and in how they go through time."""

from delegate.errors import require
from delegate.graph import Node
from delegate.graph.params import RecurrentParams
from delegate.ops.base import FLOAT, Signature, register
from delegate.ops.recurrent.base import Cell, Recurrent
from delegate.ops.recurrent.lstm_cell import LstmCell
from delegate.ops.recurrent.lstm_tensors import LstmTensors, by_gate

WEIGHTS, STATES, NORM_WEIGHTS = 1, 18, 20  # where each run of inputs starts
# Of the forward and the backward cell.
BOTH_WEIGHTS, BOTH_STATES, AUXILIARY_WEIGHTS = (1, 18), (35, 37), (40, 44)
AUXILIARY_INPUT = 39


@register("UNIDIRECTIONAL_SEQUENCE_LSTM")
class SequenceLstm(Recurrent):
    signature = Signature(("float32", "int8"), (1, 24), state=(STATES, STATES + 1))

    def check(self, node: Node) -> None:
        require(len(node.inputs) in (20, 24), f"it cannot have {len(node.inputs)} inputs")
        super().check(node)

    def cells(self, node: Node) -> list[Cell]:
        return [LstmCell(node, LstmTensors.of(node, node.input(0), WEIGHTS, STATES, NORM_WEIGHTS))]


@register("LSTM")
class Lstm(SequenceLstm):
    rank = 2

    def check_structure(self, node: Node) -> None:
        basic = node.params_as(RecurrentParams).kernel_type
        require(not basic, "it is the basic kernel; we take the full one")
        super().check_structure(node)


@register("BIDIRECTIONAL_SEQUENCE_LSTM")
class BidirectionalLstm(Recurrent):
    signature = Signature(FLOAT, (1, 48), outputs=None, state=range(35, 39))

    def check(self, node: Node) -> None:
        require(len(node.inputs) == 48, f"it cannot have {len(node.inputs)} inputs")
        super().check(node)
        params, forward = node.params_as(RecurrentParams), self.cells(node)[0]
        require(
            params.time_major
            or not params.merge_outputs
            or forward.states[0].size <= forward.width,
            "it merges the outputs of a batch that is not time-major, "
            "for which the stock kernel writes past its state",
        )

    def cells(self, node: Node) -> list[Cell]:
        """An auxiliary input with no weights of its own is the backward cell's only input."""
        source, crossed = node.input(0), any(node.inputs[AUXILIARY_INPUT + 1 :])
        sources = source, source if crossed else node.optional(AUXILIARY_INPUT) or source
        cells: list[Cell] = []
        for side, own in enumerate(sources):
            tensors = LstmTensors.of(node, own, BOTH_WEIGHTS[side], BOTH_STATES[side])
            cells.append(LstmCell(node, tensors))
            if crossed:
                weights = by_gate(node, AUXILIARY_WEIGHTS[side], tensors.gates).values()
                cells[-1].input_weights.append((node.input(AUXILIARY_INPUT), list(weights)))
        return cells
