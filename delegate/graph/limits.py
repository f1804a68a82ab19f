"""Our own limits, far above real models. They are checked before anything is allocated."""

import math
from functools import lru_cache

import numpy as np

from delegate.errors import require
from delegate.graph import Shape
from delegate.graph.derive import SUB_BYTE
from delegate.symbolic import is_fixed

MAX_RANK = 8
MAX_EXTENT = 2**31 - 1  # the interpreter has each in an int
MAX_TENSOR_BYTES = 2_000_000_000  # kernels index with 32-bit integers
MAX_NODES = 100_000  # in one subgraph
MAX_LAUNCHES = 500_000  # in one partition, where an LSTM has a few for each time step
MAX_WINDOW_STEP = 65_535  # a stride, a dilation or the side of a pool
MAX_FOLDED_BYTES = 1 << 26  # that a constant may grow to, unless it is only being widened
MAX_FOLDED_WORK = 10**10


def check_tensor(dtype: str, shape: Shape) -> None:
    (_check_remembering if is_fixed(*shape) else _check)(dtype, shape)


def _check(dtype: str, shape: Shape) -> None:
    require(len(shape) <= MAX_RANK, f"rank {len(shape)} is past our limit of {MAX_RANK}")
    require(all(extent >= 0 for extent in shape), f"shape {list(shape)} is negative")
    # An empty tensor's other axes count too, as they are still indexed.
    itemsize = 1 if dtype in SUB_BYTE else np.dtype(dtype).itemsize
    nbytes = math.prod(filter(None, shape)) * itemsize
    require(
        nbytes <= MAX_TENSOR_BYTES,
        f"shape {list(shape)} needs {nbytes:,} bytes, past our limit of {MAX_TENSOR_BYTES:,}",
    )


_check_remembering = lru_cache(maxsize=1024)(_check)
