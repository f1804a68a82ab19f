"""Makes models that lie, by damaging the op tests' graphs. A seed always gives the same one."""

import importlib
import math
import struct
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from random import Random
from typing import Any

import numpy as np

from delegate.graph import Quantization
from delegate.modelbuilder import ModelBuilder
from delegate.tflite.layouts import CUSTOM_LAYOUTS, layout_of

INTEGERS = (0, 0, 1, -1, 2, -2, 3, 7, -9, 255, 65_535, 2**20, 2**31 - 1, -(2**31))
FLOATS = (0.0, -1.0, 1e-38, 1e38, math.inf, math.nan)
TYPES = ("float32", "float16", "int32", "int64", "int8", "uint8", "int16", "bool")
TABLES = ("elementwise", "movement", "reductions", "weighted")
LARGEST_SEED_TENSOR = 5_000

Mutation = Callable[[Random, ModelBuilder], None]


@cache
def _cases_by_op() -> list[list[Any]]:
    for name in TABLES:
        importlib.import_module(f"tests.ops.test_{name}")
    by_op: dict[str, list[Any]] = {}
    for case in importlib.import_module("tests.ops.cases").EVERY_CASE:
        shapes = [getattr(each, "shape", ()) for each in case.inputs]
        if max(map(math.prod, shapes)) <= LARGEST_SEED_TENSOR:
            by_op.setdefault(case.op, []).append(case)
    return [by_op[op] for op in sorted(by_op)]


def _sparse_layer(random: Random, model: ModelBuilder) -> None:
    weights = np.eye(4, 8, dtype=np.float32)
    dense = model.op("DENSIFY", model.sparse_constant(weights, random.choice((1, 2))))
    model.output(model.op("FULLY_CONNECTED", model.input((2, 8)), dense, None))


def _custom_layers(random: Random, model: ModelBuilder) -> None:
    window: dict[str, Any] = {"stride": 2, "filter": 2}
    image, types = model.input((1, 4, 4, 2)), ("float32", "float32")
    pooled = model.multi_op("MaxPoolingWithArgmax2D", image, dtypes=types, **window)
    spread = model.op("MaxUnpooling2D", *pooled, **window)
    model.output(model.op("Resampler", spread, model.input((1, 3, 3, 2))))


def _lstm(random: Random, model: ModelBuilder) -> None:
    def weights(*shape: int) -> list[Any]:
        return [np.full(shape, gate / 8, np.float32) for gate in range(4)]

    states = [model.tensor((2, 3), is_variable=True) for _ in range(2)]
    inputs = [*weights(3, 5), *weights(3, 3), None, None, None, *weights(3), None, None, *states]
    source = model.input((2, 4, 5))
    model.output(model.op("UNIDIRECTIONAL_SEQUENCE_LSTM", source, *inputs, cell_activation="TANH"))


def _change_tensor(random: Random, model: ModelBuilder, change: Callable[[Any], Any]) -> None:
    index = random.randrange(len(model.tensors))
    model.tensors[index] = replace(model.tensors[index], **change(model.tensors[index]))


def _change_node(random: Random, model: ModelBuilder, change: Callable[[Any], Any]) -> None:
    index = random.randrange(len(model.nodes))
    model.nodes[index] = replace(model.nodes[index], **change(model.nodes[index]))


def _edited(random: Random, items: Any, newcomer: Any) -> tuple[Any, ...]:
    """With one item replaced, inserted or removed."""
    at = random.randrange(len(items) + 1)
    added, removed = random.choice([([newcomer], 1)] * 3 + [([newcomer], 0), ([], 1)])
    return (*items[:at], *added, *items[at + removed :])


def shape(random: Random, model: ModelBuilder) -> None:
    """A constant keeps its bytes, which may then be too few."""
    extent = random.choice(INTEGERS)
    _change_tensor(random, model, lambda each: {"shape": _edited(random, each.shape, extent)})


def element_type(random: Random, model: ModelBuilder) -> None:
    _change_tensor(random, model, lambda _: {"dtype": random.choice(TYPES)})


def scales(random: Random, model: ModelBuilder) -> None:
    count = random.choice((1, 1, 2, 5))
    scale, zero = random.choice([(random.choice(FLOATS), 0), (0.1, random.choice(INTEGERS))])
    wrong = Quantization((scale,) * count, (zero,) * count, random.choice((0, 1, 3, -1, 9)))
    _change_tensor(random, model, lambda _: {"quantization": random.choice((wrong, wrong, None))})


def values(random: Random, model: ModelBuilder) -> None:
    """Of axes, sizes, paddings and indices."""
    tensors = [x for x in model.tensors if x.data is not None and x.data.dtype.itemsize >= 4]
    for tensor in random.sample(tensors, min(len(tensors), 1)):
        data = np.array(tensor.data)
        if data.size:
            data.flat[random.randrange(data.size)] = random.choice(INTEGERS)
        model.tensors[tensor.index] = replace(tensor, data=data)


def role(random: Random, model: ModelBuilder) -> None:
    """A constant loses its data, or a tensor becomes a variable."""
    change = random.choice(({"data": None}, {"is_variable": True}))
    _change_tensor(random, model, lambda _: change)


def parameter(random: Random, model: ModelBuilder) -> None:
    def change(node: Any) -> dict[str, Any]:
        layout = layout_of(node.op)
        if layout is None or (node.op in CUSTOM_LAYOUTS and random.random() < 0.3):
            return {"params": replace(node.params, options=random.randbytes(random.randrange(40)))}
        name, kind = random.choice(list(layout.fields.items()))
        by_type = {"float32": FLOATS, "int32": INTEGERS, "int8": (0, 1), "bool": (False, True)}
        value: Any = random.choice(kind.file_names or by_type[kind.file_type])
        if isinstance(node.params.fields[name], tuple):
            value = _edited(random, node.params.fields[name], value)
        return {"params": replace(node.params, fields={**node.params.fields, name: value})}

    _change_node(random, model, change)


def wiring(random: Random, model: ModelBuilder) -> None:
    # The stock kernels would read a sparse constant as dense, and past its end.
    tensor = random.choice([None, *(x for x in model.tensors if x not in model.sparse_blocks)])
    side = random.choice(("inputs", "inputs", "outputs"))
    _change_node(random, model, lambda node: {side: _edited(random, getattr(node, side), tensor)})


MUTATIONS: tuple[Mutation, ...] = (
    *(shape, shape, values, values, parameter, parameter),
    *(element_type, scales, role, wiring),
)


def lying_model(seed: int) -> tuple[bytes, str]:
    """The file, and a description of how it was made."""
    random, model = Random(seed), ModelBuilder()
    if random.random() < 0.15:
        random.choice((_sparse_layer, _custom_layers, _lstm))(random, model)
    else:
        random.choice(random.choice(_cases_by_op())).add_to(model, np.random.default_rng(seed))
    mutations = random.choices(MUTATIONS, k=random.choice((0, 1, 1, 1, 2, 3)))
    for mutation in mutations:
        mutation(random, model)
    content = bytearray(model.build())
    if not mutations:  # this also reaches sparsity data, and indices into the file's own tables
        word = random.randrange(2, len(content) // 4)
        struct.pack_into("<i", content, word * 4, random.choice(INTEGERS))
    names = [mutation.__name__ for mutation in mutations] or ["a word of the file"]
    return bytes(content), f"{' + '.join(node.op for node in model.nodes)}: {', '.join(names)}"
