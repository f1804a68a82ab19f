"""Attention gives the stock answer in one launch, or two where threads share a query's keys."""

from functools import reduce

import numpy as np
import pytest

from delegate.modelbuilder import ModelBuilder
from delegate.ops.fused import Attention
from tests import control
from tests.ops.resizing import follow
from tests.support import check, create, infer, load, noise, noise_for
from tests.transformers import HEADS_FIRST, attend, causal, join_heads, split_heads

slow = pytest.mark.slow
# Batches, rows and keys. After the example come fewer keys than any step, and growing caches.
FREE_SIZES = [
    *[(2, 6, 20), (3, 21, 43), (1, 1, 1), (2, 2, 3), (1, 40, 5), (1, 9, 15), (1, 8, 16)],
    *[(1, 1, 7), (1, 1, 17), (1, 1, 300), (2, 3, 65), (1, 33, 64), (1, 70, 131)],
]


def heads(model, rows, keys, depth=16, count=2):
    return [model.input((1, count, length, depth)) for length in (rows, keys, keys)]


def check_fused(model, target, inputs=None, most=2):
    (partition,) = check(model, target, inputs).partitions
    assert partition.launches <= most


@pytest.mark.parametrize(("rows", "keys"), [(1, 77), (21, 43)])
def test_heads_are_split_and_joined_for_nothing(target, rows, keys):
    model = ModelBuilder()
    split = [split_heads(model, model.input((1, n, 48)), 16) for n in (rows, keys, keys)]
    model.output(join_heads(model, attend(model, *split)))
    check_fused(model, target)


@pytest.mark.parametrize("depth", [4, 20, 64, 72])
def test_heads_of_any_depth(target, depth):
    """A GPU keeps a small head in registers, and shares a large one by split-K."""
    model = ModelBuilder()
    operands = heads(model, 7, 37, depth)
    model.output(attend(model, *operands, lambda x: model.op("ADD", x, causal(7, 37))))
    check(model, target)


def with_transposed(model, queries, keys, values, mask):
    """Keys and values that lie as [depth, key], as some converters keep them in a cache."""
    depth = queries.shape[-1]
    scores = model.op("BATCH_MATMUL", queries, keys, adj_y=keys.shape[-2] != depth)
    weights = model.op("SOFTMAX", model.op("ADD", scores, mask))
    return model.op("BATCH_MATMUL", weights, values, adj_y=values.shape[-2] == depth)


@pytest.mark.parametrize("turned", ["keys", "values", "keys and values"])
def test_decoding_from_a_transposed_cache(backend, turned):
    model, keys = ModelBuilder(), 77
    shapes = [(32, keys) if name in turned else (keys, 32) for name in ("keys", "values")]
    operands = [model.input((1, 2, *shape)) for shape in [(2, 32), *shapes]]
    model.output(with_transposed(model, *operands, causal(2, keys + 30)[:, 30:][:, ::-1].copy()))
    (check_fused if backend.name == "CPU" else check)(model, backend)


def test_a_causal_mask(backend):
    model = ModelBuilder()
    model.output(attend(model, *heads(model, 70, 75), lambda x: model.op("ADD", x, causal(70, 75))))
    check_fused(model, backend)


def test_grouped_heads_in_a_composite(backend):
    def decomposition(body, queries, keys, values):
        def repeated(x):
            shared = body.op("EXPAND_DIMS", x, 2)
            copies = body.op("BROADCAST_TO", shared, [1, 2, 3, 32, 8], version=2)
            return body.op("RESHAPE", copies, [1, 6, 32, 8])

        return [attend(body, queries, repeated(keys), repeated(values))]

    model = ModelBuilder()
    operands = [model.input(shape) for shape in [(1, 6, 9, 8), (1, 2, 32, 8), (1, 2, 32, 8)]]
    name = "odml.scaled_dot_product_attention"
    model.output(*control.call(model, decomposition, *operands, name=name))
    check_fused(model, backend)


@pytest.mark.parametrize(("rows", "depth"), [(1, 16), (16, 16), (5, 64)])
@pytest.mark.parametrize("kind", ["keys", "boolean", "finite", "capped"])
def test_masks(request, target, kind, rows, depth):
    model, keys = ModelBuilder(), 130
    operands = heads(model, rows, keys, depth)
    mask = model.input((keys,) if kind == "keys" else (2, rows, keys))
    change = {
        "keys": lambda x: model.op("ADD", mask, x),
        "boolean": lambda x: model.op(
            "SELECT_V2", model.op("EQUAL", mask, 0.0, dtype="bool"), x, -1e30, dtype="float32"
        ),
        "finite": lambda x: model.op("ADD", x, model.op("MUL", mask, 3e-9)),
        "capped": lambda x: model.op("ADD", model.op("MUL", model.op("TANH", x), 5.0), mask),
    }
    model.output(attend(model, *operands, change[kind]))
    inputs = noise_for(load(model))
    inputs[-1][...] = -1e9
    inputs[-1][..., 70:75] = inputs[-1][..., -1] = 0  # so that whole blocks are hidden
    if kind != "keys":
        inputs[-1][1, 0] = -1e9  # a row that sees no key weighs them all alike
    # The "other" targets have too few bindings for one launch to take the mask as well.
    if depth == 16 and "other" not in request.node.callspec.params["target"]:
        check_fused(model, target, inputs, most=3)
    else:
        check(model, target, inputs)


@pytest.mark.parametrize(("rows", "depth"), [(1, 16), (16, 16), (5, 64)])
@pytest.mark.parametrize("order", ["fill, add", pytest.param("add, fill, add", marks=slow)])
def test_added_and_boolean_masks_together(target, order, rows, depth):
    """A score stays under an added -10,000, and a fill stays one under an added 10,000."""
    model, keys = ModelBuilder(), 40
    # Scores in sixty-fourths, which adding 10,000 does not round.
    inputs = [np.rint(noise(1, 2, n, depth, seed=n) * 2) / 2 for n in (rows, keys, keys)]
    visible = causal(rows, keys + 8)[:, 8:] == 0
    visible[:, ::3] = False
    padding = np.float32([[np.linspace(-1e4, -1e4 + 39 / 8, keys)], [1e4 * ~visible[0]]])
    steps = {
        "add": lambda x: model.op("ADD", x, padding),
        "fill": lambda x: model.op(
            "SELECT_V2", model.constant(visible), x, -1e4, dtype="float32", shape=x.shape
        ),
    }

    def change(scores):
        return reduce(lambda x, name: steps[name](x), order.split(", "), scores)

    model.output(attend(model, *heads(model, rows, keys, depth), change))
    check(model, target, inputs)


def test_two_masks_that_vary_by_row(backend):
    model = ModelBuilder()
    operands = heads(model, 40, 70)
    bias, visible = noise(2, 40, 70) - 8192 * (np.arange(70) < 35), causal(40, 70) == 0

    def change(scores):
        biased = model.op("ADD", scores, np.float32(np.rint(bias * 8) / 8))
        return model.op("SELECT_V2", model.constant(visible), biased, -1e4, dtype="float32")

    model.output(attend(model, *operands, change))
    check_fused(model, backend, [np.rint(noise(*x.shape) * 2) / 2 for x in operands])


def test_scores_that_would_overflow_an_exponential(backend):
    model = ModelBuilder()
    model.output(attend(model, *heads(model, 16, 70)))
    rising = np.linspace(-200, 200, 70, dtype=np.float32)[:, None] * np.eye(1, 16, dtype=np.float32)
    inputs = [
        np.ones((1, 2, 16, 16), np.float32),
        np.stack([[rising, -rising]]),
        noise(1, 2, 70, 16),
    ]
    check_fused(model, backend, inputs)


def test_scores_that_others_read_are_stored():
    model, kept = ModelBuilder(), []
    model.output(attend(model, *heads(model, 16, 32), lambda x: kept.append(x) or x), *kept)
    check(model, "cpu")


def test_memory_does_not_grow_with_the_square_of_the_length():
    model, gpu = ModelBuilder(), create("cpu")
    model.output(attend(model, *heads(model, 2048, 2048)))
    interpreter = load(model, gpu)
    infer(interpreter, noise_for(interpreter))
    assert gpu.report.memory_bytes < 2048 * 2048


@pytest.fixture
def free_attentions(monkeypatch):
    """A list that gains each fused attention that is lowered for a resizable plan."""
    nodes, lower = [], Attention.lower

    def noting(op, node, lowering):
        nodes.extend([node] if lowering.plan.constraints else [])
        lower(op, node, lowering)

    monkeypatch.setattr(Attention, "lower", noting)
    return nodes


def follow_free(model_for, shapes_at, target, change=lambda inputs: inputs, sizes=FREE_SIZES):
    model = ModelBuilder()
    model.output(model_for(model, *map(model.input, shapes_at(*FREE_SIZES[0]))))
    calls = [[noise(*x, seed=i) for i, x in enumerate(shapes_at(*each))] for each in sizes]
    follow(model, target, [*map(change, calls)])


def hiding_most_keys(inputs):
    """Whole blocks are hidden, and each row sees at least its last key."""
    inputs[-1][..., 3:-1][..., :140] = -1e9
    inputs[-1][..., ::2, :-1] = -1e9
    return inputs


@pytest.mark.families
@pytest.mark.parametrize("depth", [8, 64])
def test_free_batches_rows_and_keys(request, target, depth, free_attentions):
    def model_for(model, *inputs):
        *operands, mask = inputs
        split = [model.op("TRANSPOSE", each, HEADS_FIRST) for each in operands]
        mixed = attend(model, *split, lambda x: model.op("ADD", x, mask))
        return model.op("TRANSPOSE", mixed, HEADS_FIRST)

    def shapes_at(batch, rows, keys):
        return [*((batch, n, 2, depth) for n in (rows, keys, keys)), (batch, 1, rows, keys)]

    # In a shader with a processor's schedule, one thread's share of the last size is past the limit
    # on loops. That size rightly gets a plan of its own.
    is_limited = any(f"{name}-other" in request.node.name for name in ("opengl", "vulkan"))
    sizes = FREE_SIZES[:-1] if is_limited else FREE_SIZES
    follow_free(model_for, shapes_at, target, hiding_most_keys, sizes)
    assert free_attentions or any(x in request.node.name for x in ("other", "numpy"))


def test_one_query_of_grouped_heads_against_a_growing_cache(backend, free_attentions):
    def model_for(model, queries, *inputs):
        *cache, mask = inputs
        copies = [model.op("TILE", each, [1, 1, 2, 1, 1]) for each in cache]
        repeated = [model.op("RESHAPE", each, [1, 4, -1, 16]) for each in copies]
        seen = model.op("GREATER", mask, -2.0, dtype="bool")

        def change(scores):
            return model.op("SELECT_V2", seen, scores, -1e30, dtype="float32")

        return attend(model, queries, *repeated, change)

    def shapes_at(batch, rows, keys):
        return [(1, 4, 1, 16), (1, 2, 1, keys, 16), (1, 2, 1, keys, 16), (1, keys)]

    follow_free(model_for, shapes_at, backend, hiding_most_keys)
    assert free_attentions


def test_free_keys_that_lie_by_column(free_attentions):
    def model_for(model, queries, keys, values):
        weights = model.op("SOFTMAX", model.op("BATCH_MATMUL", queries, keys))
        return model.op("BATCH_MATMUL", weights, values)

    follow_free(model_for, lambda n, t, u: [(n, t, 12), (n, 12, u), (n, u, 5)], "cpu")
    assert free_attentions


def test_a_growing_transposed_cache(free_attentions):
    def model_for(model, queries, keys, values):
        weights = model.op("SOFTMAX", model.op("BATCH_MATMUL", queries, keys))
        return model.op("BATCH_MATMUL", weights, values, adj_y=True)

    follow_free(model_for, lambda n, t, u: [(n, 1, 16), (n, 16, u), (n, 8, u)], "cpu")
    assert free_attentions


def test_a_free_depth_is_not_fused(free_attentions):
    follow_free(attend, lambda n, t, u: [(2, 16, t), (2, 32, t), (2, 32, u)], "cpu")
    assert not free_attentions


def test_keras_attention_of_any_length(shared_model, free_attentions):
    model = shared_model("../varying/keras_attention_any_length")
    shapes = (1, 1), (2, 21), (1, 2), (1, 8), (3, 120)
    calls = [[np.int32(np.abs(noise(*shape)) * 50)] for shape in shapes]
    follow(model, "cpu", calls)
    assert free_attentions
