"""The figures that `--check` holds each target to. They are what it reaches today."""

from collections.abc import Iterator
from fnmatch import fnmatch
from typing import Any, NamedTuple


class Goal(NamedTuple):
    figure: str
    targets: str  # patterns
    models: str  # "float", "8-bit" or "*"
    limit: float
    is_floor: bool = False


GOALS = (
    Goal("bound", "g610-*", "float", 0.8, is_floor=True),
    Goal("products", "amd-*", "float", 1.5),
    Goal("products", "g610-vulkan", "8-bit", 1.0),
    Goal("products", "amd-vulkan", "8-bit", 0.6),
    Goal("with_half_arithmetic", "*", "float", 1.12),
    Goal("with_half_storage", "*-*", "float", 1.3),
    Goal("depthwise", "g610-* a660-* amd-* intel-* orin-*", "float", 3),
    Goal("depthwise", "g52-*", "float", 3.3),
    Goal("depthwise", "v3d-*", "float", 4.5),
    Goal("spills", "g610-* v3d-* orin-*", "*", 0),
    Goal("starved", "*", "*", 0),
    Goal("cycles", "a72 a76 a710", "*", 0.95),
    Goal("cycles", "a76 a710", "8-bit", 0.85),
    # llvm-mca overprices XNNPACK's kernels for these in-order cores, so their cycles prove nothing.
    Goal("over_xnnpack", "a53 a55", "float", 0.65),
    Goal("over_xnnpack", "a53", "8-bit", 0.93),
    Goal("over_xnnpack", "a55", "8-bit", 0.72),
)


def misses(row: dict[str, Any]) -> Iterator[str]:
    for figure, targets, models, limit, is_floor in GOALS:
        applies = any(fnmatch(row["target"], each) for each in targets.split())
        if applies and fnmatch(row["type"], models) and figure in row:
            value = round(row[figure], 2)
            if value < limit if is_floor else value > limit:
                yield f"{row['target']}, {row['model']}: {figure} is {value}, and the goal {limit}"
