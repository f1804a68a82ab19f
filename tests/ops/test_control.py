"""Loops and branches inside a partition."""

import logging

import numpy as np
import pytest

from delegate import GpuBackend
from delegate.compiler import compile as compiler
from delegate.modelbuilder import ModelBuilder
from tests.control import branch, loop, repeat, with_mean, with_row
from tests.ops.resizing import ask
from tests.support import assert_same, check, create, infer, load, noise, unsupported
from tests.tflite.test_fast_path import our_frames_in


def check_calls(model, backend, *calls, **options):
    gpu = create(backend, **options)
    stock, subject = load(model), load(model, gpu)
    for inputs in calls:
        assert_same(infer(subject, inputs), infer(stock, inputs))
    assert not gpu.report.left and len(gpu.report.partitions) == 1, str(gpu.report)
    return gpu.report


def recurrent(model, turns, frames):
    def turn(body, count, rows, state, frames, weights):
        mixed = body.op("FULLY_CONNECTED", state, weights)
        state = body.op("TANH", body.op("ADD", mixed, body.op("GATHER", frames, count)))
        return with_row(body, rows, count, state), state, frames, weights

    return repeat(model, turns, turn, np.ones(frames.shape, "f"), noise(2, 5), frames, noise(5, 5))


def test_counted_and_uncounted_loops(target):
    model = ModelBuilder()
    frames, turns = model.input((7, 2, 5)), model.input((), "int32")
    first, state, _, _ = recurrent(model, 7, frames)
    model.output(state, *recurrent(model, turns, first)[:3])
    check_calls(model, target, *([noise(7, 2, 5, seed=n), np.int32(n)] for n in (7, 0, 3)))


def test_state_that_swaps_repeats_or_becomes_constant(target):
    def turn(body, count, a, b, c, d, e):
        swapped = body.op("RESHAPE", b, [3]), body.op("RESHAPE", a, [3])
        return *swapped, body.op("ADD", c, a), body.op("NEG", noise(3)), body.op("ADD", d, e)

    model = ModelBuilder()
    x, y = model.input((3,)), model.input((3,))
    model.output(*repeat(model, model.input((), "int32"), turn, x, y, x, y, x))
    check_calls(model, target, *([noise(3), noise(3, seed=1), np.int32(n)] for n in (1, 2, 5)))


def test_branches_in_loops_in_a_branch(target):
    def halve_or_triple(body, n, steps):
        odd = body.op("EQUAL", body.op("FLOOR_MOD", n, 2), 1, dtype="bool")
        up = lambda g, x: [g.op("ADD", g.op("MUL", x, 3), 1)]  # noqa: E731
        (following,) = branch(body, odd, up, lambda g, x: [g.op("FLOOR_DIV", x, 2)], n)
        (more,) = repeat(body, 2, lambda g, count, x: [g.op("ADD", x, count)], steps)
        return following, more

    def collatz(body, n):
        going = lambda g, x, _: g.op("GREATER", x, 1, dtype="bool")  # noqa: E731
        return loop(body, going, halve_or_triple, n, 0)[1:]

    model = ModelBuilder()
    n = model.input((), "int32")
    positive = model.op("GREATER", n, 0, dtype="bool")
    model.output(*branch(model, positive, collatz, lambda g, x: [g.op("NEG", x)], n))
    check_calls(model, target, *([np.int32(n)] for n in (6, -4, 1, 7)))


@pytest.mark.parametrize("reads_the_old_rows", [False, True])
def test_a_row_is_written_in_place_unless_the_old_ones_are_needed(monkeypatch, reads_the_old_rows):
    def turn(body, count, rows, total):
        flat = body.op("RESHAPE", rows, [-1]) if reads_the_old_rows else total
        new = with_row(body, rows, count, body.op("ADD", noise(8), total))
        return new, body.op(
            "ADD", total, body.op("MUL", body.op("SUM", flat, 0, keep_dims=True), 0.01)
        )

    plans, lower = [], compiler.lower
    monkeypatch.setattr(compiler, "lower", lambda *given: plans.append(lower(*given)) or plans[-1])
    model = ModelBuilder()
    model.output(*repeat(model, 4, turn, model.input((500, 8)), noise(1)))
    check_calls(model, "cpu", [noise(500, 8)])
    whole = {x for each in plans[0].launches for x in each.allocations if x.nbytes == 16000}
    assert len(whole) == 2 + reads_the_old_rows  # the input and the state


def test_a_row_past_the_end_fails_the_call_and_ends_the_loop(backend):
    model = ModelBuilder()
    model.output(recurrent(model, model.input((), "int32"), model.input((7, 2, 5)))[0])
    subject = load(model, create(backend))
    with pytest.raises(RuntimeError, match=r"out of range|does not fit"):
        infer(subject, [np.int32(2**31 - 1), noise(7, 2, 5)])
    inputs = [np.int32(7), noise(7, 2, 5)]
    assert_same(infer(subject, inputs), infer(load(model), inputs))


def test_profiling_and_float16(backend):
    model = ModelBuilder()
    frames = model.op("NEG", model.input((7, 2, 5)))
    model.output(model.op("ABS", recurrent(model, model.input((), "int32"), frames)[0]))
    inputs = [noise(7, 2, 5), np.int32(5)]
    layers = check_calls(model, backend, inputs, profiling=True).partitions[0].layers
    assert [each.ops for each in layers] == [("NEG",), ("WHILE",), ("ABS",)]
    (got,) = infer(load(model, create(backend, precision_loss_allowed=True)), inputs)
    np.testing.assert_allclose(got, infer(load(model), inputs)[0], atol=1e-2)


def _decoder(model, limit, first):
    """Its tokens and its cache start empty. Each turn attends to the whole cache."""

    def turn(body, count, state, tokens, cache):
        cache = body.op("CONCATENATION", cache, state)
        weights = body.op("SOFTMAX", body.op("BATCH_MATMUL", state, cache, adj_y=True))
        state = body.op(
            "SIN",
            body.op("FULLY_CONNECTED", body.op("BATCH_MATMUL", weights, cache), noise(8, 8), None),
        )
        token = body.op("ARG_MAX", state, 1, dtype="int32", output_type="int32")
        return [state, body.op("CONCATENATION", tokens, token), cache]

    tokens = model.input((0,), "int32", has_unknown_size=True)
    return repeat(model, limit, turn, first, tokens, model.input((0, 8), has_unknown_size=True))


def _follow_turns(model, backend, calls, caplog):
    caplog.set_level(logging.INFO, "delegate")
    stock, subject = load(model), load(model, gpu := create(backend))
    for inputs in calls:
        assert_same(ask(subject, inputs), ask(stock, inputs))
    assert not gpu.report.left and "kernels cannot take" not in caplog.text
    return subject


def test_a_loop_whose_rows_grow(target, caplog):
    model = ModelBuilder()
    rows, limit = model.input((2, 4), has_unknown_size=True), model.input((), "int32")
    (grown,) = repeat(model, limit, with_mean, rows)
    model.output(model.op("NEG", grown), model.op("SUM", grown, 0))
    sizes = [(2, 3), (2, 0), (2, 70), (1, 5), (9, 1), (3, 30), (40, 4)]
    _follow_turns(model, target, [[noise(n, 4), np.int32(turns)] for n, turns in sizes], caplog)


def _decoded(turns, state):
    tokens, cache = [], np.zeros((0, 8), np.float32)
    for _ in range(turns):
        cache = np.concatenate([cache, state])
        weights = np.exp(state @ cache.T)
        state = np.sin(weights / weights.sum() @ cache @ noise(8, 8).T)
        tokens.append(state.argmax())
    return [state, np.int32(tokens)]


def test_a_decoding_loop_that_starts_empty(backend, caplog):
    """The stock WHILE fails on an empty tensor."""
    caplog.set_level(logging.INFO, "delegate")
    model = ModelBuilder()
    model.output(*_decoder(model, model.input((), "int32"), model.input((1, 8)))[:2])
    subject = load(model, create(backend))
    for turns in (3, 1, 12, 40, 2):
        inputs = [np.int32(turns), state := noise(1, 8), np.zeros(0, np.int32), noise(0, 8)]
        assert_same(infer(subject, inputs), _decoded(turns, state))
    assert "kernels cannot take" not in caplog.text
    subject.set_tensor(0, np.int32(300))
    assert backend is not GpuBackend.CPU or not our_frames_in(subject.invoke)


def test_loops_that_double_and_shrink_one_after_another(backend, caplog):
    model = ModelBuilder()
    x = model.input((3,), has_unknown_size=True)
    (x,) = repeat(model, 4, lambda g, _, y: [g.op("CONCATENATION", y, g.op("SIN", y))], x)
    model.output(*repeat(model, 5, lambda g, _, y: [g.op("SLICE", y, [2], [-1])], x))
    _follow_turns(model, backend, [[noise(3)]], caplog)


def test_a_growing_loop_that_reaches_a_shape_it_cannot_take(backend):
    def turn(body, count, rows):
        row = body.op(
            "SLICE",
            noise(6, 4),
            [0, 0],
            body.op("SHAPE", rows, dtype="int32", out_type="int32"),
            shape=rows.shape,
        )
        return with_mean(body, count, body.op("ADD", rows, row))

    model = ModelBuilder()
    limit, rows = model.input((), "int32"), model.input((2, 4), has_unknown_size=True)
    model.output(*repeat(model, limit, turn, rows))
    stock, subject = load(model), load(model, gpu := create(backend))
    with pytest.raises(RuntimeError, match="7 from 0 does not fit in 6"):
        infer(subject, [np.int32(6), noise(2, 4)])
    assert_same(infer(subject, last := [np.int32(5), noise(2, 4)]), infer(stock, last))
    assert not gpu.report.left


@pytest.mark.parametrize("turns", [1, 3])
def test_a_node_that_needs_the_size_that_a_loop_ends_at_is_left(turns):
    model = ModelBuilder()
    (rows,) = repeat(model, turns, with_mean, model.input((2, 4), has_unknown_size=True))
    shape = model.op("SHAPE", rows, dtype="int32", out_type="int32")
    same = model.op("RESHAPE", model.op("SIN", rows), shape, shape=rows.shape)
    model.output(model.op("ADD", same, noise(2 + turns, 4), shape=(2 + turns, 4)))
    check(model, "cpu", left=["ADD"])


def test_a_loop_that_starts_to_grow_after_a_resize_is_peeled_if_it_must_be(backend):
    model = ModelBuilder()
    more = model.input((0, 4), has_unknown_size=True)
    turn = lambda g, _, rows, more: [g.op("CONCATENATION", rows, more), more]  # noqa: E731
    rows, _ = repeat(model, 3, turn, model.input((8, 4), has_unknown_size=True), more)
    model.output(model.op("ADD", rows, noise(8, 4)))
    got = ask(load(model, create(backend)), [noise(2, 4)] * 2)
    assert_same(got, [np.tile(noise(2, 4), (4, 1)) + noise(8, 4)])


def test_a_loop_that_changes_a_rank_is_left_body_and_all():
    model = ModelBuilder()
    turn = lambda body, _, x: [body.op("EXPAND_DIMS", x, 0)]  # noqa: E731
    model.output(model.op("NEG", *repeat(model, 3, turn, model.input((2, 4)))))
    report = check(model, "cpu", left=["WHILE", "NEG", "LESS", "ADD", "EXPAND_DIMS"])
    assert "[2, 4]] to [[], [1, 2, 4]]" in report.left[0].reason and not report.partitions


def test_shapes_that_change_only_after_a_resize(backend):
    model = ModelBuilder()
    x = model.input((1, 3), has_unknown_size=True)
    model.output(repeat(model, 4, lambda g, _, a, b: [g.op("ADD", a, b), b], noise(1, 3), x)[0])
    subject = load(model, create(backend))
    subject.resize_tensor_input(x.index, (5, 3))
    subject.allocate_tensors()
    assert_same(infer(subject, [noise(5, 3)]), [noise(1, 3) + 4 * noise(5, 3)])


def test_a_steady_loop_that_is_left_still_has_its_body_delegated(backend):
    model = ModelBuilder()
    turn = lambda g, _, x: [g.op("SIN", unsupported(g, x))]  # noqa: E731
    model.output(*repeat(model, 3, turn, model.input((1, 2, 2, 3))))
    report = check(model, backend, left=["WHILE", "CONV_2D"])
    assert "in its body, CONV_2D is left" in report.left[0].reason and report.partitions


def test_branches_of_other_shapes_are_taken_only_if_a_shape_decides():
    for decides, left in (("SHAPE", []), ("SUM", ["IF"])):
        model = ModelBuilder()
        x = model.input((4,), "int32")
        size = (
            model.op("SHAPE", x, out_type="int32") if decides == "SHAPE" else model.op("SUM", x, 0)
        )
        large = model.op("GREATER", size, 2, dtype="bool")
        halved, doubled = (
            (lambda g, y: [g.op("SLICE", y, [0], [2])]),
            lambda g, y: [g.op("TILE", y, [2])],
        )
        model.output(*branch(model, large, halved, doubled, x))
        check(model, "cpu", [np.int32([1, 2, 3, 4])], left=left)


def test_tuning_does_not_time_a_loop_on_made_up_inputs():
    """From zero, this one would never end."""
    model = ModelBuilder()
    going = lambda g, n, _: g.op("NOT_EQUAL", n, 1, dtype="bool")  # noqa: E731
    turn = lambda g, n, x: [g.op("FLOOR_DIV", n, 2), x]  # noqa: E731
    n, x = loop(model, going, turn, model.input((), "int32"), model.input((1, 4)))
    model.output(n, model.op("FULLY_CONNECTED", x, noise(4, 4)))
    check_calls(model, "cpu", [np.int32(9), noise(1, 4)], inference_preference="SUSTAINED_SPEED")


@pytest.mark.parametrize(("order", "left"), [(1, []), (-1, ["WHILE"])])
def test_a_value_that_only_changes_its_place(order, left):
    def turn(body, count, *state):
        a, b = state[::order]
        return (b, body.op("ADD", a, b))[::order]

    model = ModelBuilder()
    model.output(*repeat(model, 4, turn, model.input((2,)), model.input((2,))))
    check(model, "cpu", left=left)
