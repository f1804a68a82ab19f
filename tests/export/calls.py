"""The inputs of some calls to each model, and what the CPU backend answers."""

from functools import cache

import numpy as np

from delegate.measuring.interpreters import allocate
from tests.export import models
from tests.support import create, infer, load, noise


def _alike(*shape):
    return [[noise(*shape, seed=seed)] for seed in range(2)]


def _with_turns(*pairs):
    return [[noise(*shape), np.int32(turns)] for shape, turns in pairs]


CALLS = {
    models.convolutions: _alike(1, 24, 24, 3),
    models.pointwise: _alike(1, 96, 96, 16),
    models.ranked: _alike(4000, 9),
    models.long_loop: _with_turns(((4000,), 3), ((4000,), 0)),
    models.quantized: [[(x * 127).astype(np.int8)] for (x,) in _alike(1, 9, 9, 24)],
    models.hybrid: _alike(16, 256),
    models.sparse: _alike(2, 64),
    models.embedding: [[np.int64([0, 4999, 17])], [np.int64([3, 3, 1])]],
    models.counter: _with_turns(((4, 20), 1), ((4, 20), 5), ((4, 20), 0)),
    models.overflowing: _alike(64),
    models.plain_outputs: _alike(3),
    models.any_size: [
        [noise(*x, 3)] for x in [(2, 40, 40), (1, 3, 3), (1, 1, 1), (2, 17, 4), (1, 30, 39)]
    ],
    models.lstm: [[noise(2, n, 7, seed=at)] for at, n in enumerate([5, 5, 30, 30, 1, 12])],
    models.growing: _with_turns(((2, 4), 3), ((2, 4), 0), ((2, 4), 70), ((9, 4), 1), ((1, 4), 5)),
    models.divided: [[noise(1, rows, 6, 4)] for rows in (6, 20, 2, 7)],
    models.steered: _alike(1, 4, 4, 2),
    models.shape_as_data: [[noise(1, rows, 4, 2)] for rows in (4, 90, 2, 37, 4)],
    models.after_growth: _with_turns(((2, 1, 1, 4), 3), ((2, 1, 1, 4), 11)),
}


def ask(interpreter, inputs):
    allocate(interpreter, [each.shape for each in inputs])
    return infer(interpreter, inputs)


@cache
def answers_of(make, **options):
    interpreter = load(models.content_of(make), create("cpu", cache_allowed=False, **options))
    return [ask(interpreter, inputs) for inputs in CALLS[make]]


def name_of(make):
    return make.__name__
