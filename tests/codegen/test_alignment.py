"""A vector may start at any element."""

import numpy as np
import pytest

from delegate import get_backend
from delegate.codegen.index import Index
from delegate.codegen.maths import where
from tests.codegen.running import run_kernel


@pytest.mark.parametrize(("read_at", "written_at"), [(1, 0), (0, 1)], ids=["load", "store"])
def test_float16_vectors_of_every_width_at_an_odd_element(backend, read_at, written_at):
    """PoCL 3.1 takes eight or more to be aligned, and faults where a comparison loads them."""
    most = get_backend(backend).all_devices()[0].target.limits.lanes
    widths = [lanes for lanes in (2, 4, 8, 16) if lanes <= most]
    data = np.random.default_rng(0).uniform(-9, 9, (2, 4, 32)).astype(np.float16)

    def build(k, source, result):
        with k.grid(1):
            for row, lanes in enumerate(widths):
                starts = Index(32 * row), Index(32 * row + data[0].size)
                a, b = (k.load(source, at + read_at, lanes) for at in starts)
                for at in starts:
                    k.write(result, at + written_at, where(a < b, a, b))

    got = run_kernel(backend, build, data, data.shape)
    for row, lanes in enumerate(widths):
        want = data[:, row, read_at : read_at + lanes].min(axis=0)
        assert (got[:, row, written_at : written_at + lanes] == want).all()
