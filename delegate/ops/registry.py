"""The ops by name. Importing a family's module registers its ops."""

from collections import UserDict
from collections.abc import Iterator
from functools import cache
from typing import TypeVar

from delegate.process import interrupts

Entry = TypeVar("Entry")

# Most models have none of these, and every start would pay for importing them.
ON_DEMAND = {
    "vision.detection": ["TFLite_Detection_PostProcess"],
    "vision.mediapipe": ["MaxPoolingWithArgmax2D", "MaxUnpooling2D", "Resampler"],
    "reduction.ranking": ["ARG_MAX", "ARG_MIN", "TOPK_V2"],
    "recurrent.lstm": ["LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM"],
    "recurrent.rnn": ["RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN"],
    "recurrent.svdf": ["SVDF"],
    "spectral": ["RFFT2D", "COMPLEX_ABS", "IMAG", "REAL"],
    "linear.transposed_convolution": [
        "TRANSPOSE_CONV",
        "CONV_3D_TRANSPOSE",
        "Convolution2DTransposeBias",
    ],
    "movement.scattering": ["SCATTER_ND", "STABLEHLO_SCATTER"],
}
_FAMILIES = {name: family for family, names in ON_DEMAND.items() for name in names}


class Registry(UserDict[str, Entry]):
    def __getitem__(self, name: str) -> Entry:
        if name in _FAMILIES:  # even if it is there: another thread may be halfway through
            _import_family(_FAMILIES[name])
        return self.data[name]

    def __contains__(self, name: object) -> bool:
        return name in self.data or name in _FAMILIES

    def __iter__(self) -> Iterator[str]:
        return iter({**self.data, **_FAMILIES})

    def __len__(self) -> int:
        return len({*self})


@cache
def _import_family(family: str) -> None:
    interrupts.import_late(f"delegate.ops.{family}")
