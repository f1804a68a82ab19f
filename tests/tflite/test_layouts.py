"""Parameters pass between a file's fields and a node's dataclass without loss."""

import pytest

from delegate.errors import ModelError
from delegate.graph import Node
from delegate.graph.params import Activation, Padding, WindowParams
from delegate.ops import REGISTRY
from delegate.tflite.layouts import layout_of


def fields_for(op):
    """No two numbers are equal, so a field that lands in another's place shows."""
    kinds = enumerate(layout_of(op).fields.items(), 2)
    return {name: kind.file_names[-1] if kind.file_names else n for n, (name, kind) in kinds}


@pytest.mark.parametrize("op", [op for op in REGISTRY if layout_of(op)])
def test_every_field_comes_back(op):
    layout, fields = layout_of(op), fields_for(op)
    assert layout.fields_of(layout.apply(fields, Node(0, op, (), ()))) == fields


def test_axes_run_from_depth_to_width():
    fields = {"padding": "SAME", "activation": "RELU6", "stride_w": 1, "stride_h": 2, "stride_d": 3}
    fields |= {"dilation_w": 4, "dilation_h": 5, "dilation_d": 6}
    node = layout_of("CONV_3D").apply(fields, Node(0, "CONV_3D", (), ()))
    assert node.params == WindowParams(padding=Padding.SAME, stride=(3, 2, 1), dilation=(6, 5, 4))
    assert node.activation is Activation.RELU6


def test_an_unknown_member_of_an_enum_is_a_reason():
    fields = fields_for("CONV_2D") | {"padding": "UNKNOWN"}
    with pytest.raises(ModelError, match="its padding must be SAME or VALID"):
        layout_of("CONV_2D").apply(fields, Node(0, "CONV_2D", (), ()))
