"""The ops by name. Importing a family's module registers its ops."""

import re
from collections import UserDict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TypeVar

from delegate.process import interrupts

Entry = TypeVar("Entry")

# Most models have none of these families, and every start would pay for importing them. Their ops'
# names are read from their source instead, so each must spell them out in `@register(...)`.
ON_DEMAND = (
    "audio",
    "elementwise.stablehlo",
    "linear.transposed_convolution",
    "movement.diagonals",
    "movement.scattering",
    "movement.searching",
    "movement.segments",
    "movement.slice_gathering",
    "recurrent.lstm",
    "recurrent.rnn",
    "recurrent.svdf",
    "reduction.ranking",
    "reduction.windows",
    "spectral",
    "vision.detection",
    "vision.mediapipe",
    "vision.non_max_suppression",
)


class Registry(UserDict[str, Entry]):
    """A mapping that also has the ops of rare families, and imports one when it is looked up."""

    def __getitem__(self, name: str) -> Entry:
        # Even if the op is there: another thread may be halfway through its module.
        if family := _families().get(name):
            _import_family(family)
        return self.data[name]

    def __contains__(self, name: object) -> bool:
        return name in _families() or name in self.data

    def __iter__(self) -> Iterator[str]:
        return iter({**_families(), **self.data})

    def __len__(self) -> int:
        return len({*self})


@cache
def _families() -> dict[str, str]:
    """Finds the family of each rare op."""
    return {name: family for family in ON_DEMAND for name in _names_in(family)}


def _names_in(family: str) -> list[str]:
    try:
        source = Path(__file__).parent.joinpath(*family.split(".")).with_suffix(".py").read_bytes()
    except (FileNotFoundError, NotADirectoryError):  # a frozen or zipped program has no such files
        _import_family(family)
        return []
    calls = b"".join(re.findall(rb"\n@register\(([^)]*)\)", source))
    return calls.decode().split('"')[1::2]


@cache
def _import_family(family: str) -> None:
    interrupts.import_late(f"delegate.ops.{family}")
