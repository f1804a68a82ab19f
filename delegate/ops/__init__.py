"""What TFLite's ops mean: their types, checks, shape rules, references and choice of kernel.

The ops are grouped by kind. The common families are imported here, and the registry imports the
rarer ones on demand.
"""

# ruff: noqa: F401 - importing a family registers its ops
from delegate.ops import control
from delegate.ops.base import REGISTRY, Fusion, Reads
from delegate.ops.dispatch import check, evaluate, lookup, work_of
from delegate.ops.elementwise import arithmetic, conversion, functions, selecting
from delegate.ops.elementwise.base import Elementwise
from delegate.ops.linear import convolution, dense
from delegate.ops.movement import (
    batching,
    gathering,
    joining,
    padding,
    shaping,
    slicing,
    views,
    windows,
)
from delegate.ops.reduction import normalisation, reduce
from delegate.ops.vision import pooling, resize

__all__ = ["REGISTRY", "Elementwise", "Fusion", "Reads", "check", "evaluate", "lookup", "work_of"]
