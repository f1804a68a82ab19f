"""The spectrogram and the mel cepstrum that start a keyword spotter."""

import pytest

from tests.ops.cases import build, case, check_cases, given, table, x
from tests.support import create, infer, load


def spectrogram(sound, window, stride, squared=True):
    params = {"window_size": window, "stride": stride, "magnitude_squared": squared}
    return case("AudioSpectrogram", sound, **params)


def mfcc(shape, rate, low=20, high=4000, bands=40, count=13, span=(0, 9)):
    limits = {"lower_frequency_limit": low, "upper_frequency_limit": high}
    counts = {"filterbank_channel_count": bands, "dct_coefficient_count": count}
    return case("Mfcc", x(*shape, span=span), rate, **limits, **counts)


OF_ANY_SIZE = [spectrogram(x("9*t+20", "n"), 24, 7), mfcc(("n", "t", 33), 16000, bands=6, count=5)]


@table(
    spectrograms=[
        spectrogram(x(1600, 1), 480, 320),
        spectrogram(x(90, 2), 32, 40, squared=False),
        spectrogram(x(7, 1), 2, 1),
        spectrogram(x(7, 1), 8, 1),
    ],
    cepstra=[
        mfcc((1, 3, 257), [16000]),
        mfcc((2, 3, 129), given([22050], "int32"), low=300, high=11025, bands=18, count=18),
        mfcc((1, 2, 17), 16000, bands=30),  # so many that some have no bin
        mfcc((1, 2, 65), 8000, span=(0, 0)),
        mfcc((1, 2, 65), given(6000, "int32")),  # the spectrum ends below the top band
    ],
)
def test_audio(cases, target):
    check_cases(cases, target)


def test_a_sample_rate_of_zero_fails_the_call(backend):
    model, inputs, _ = build([mfcc((1, 2, 65), given(0, "int32"))])
    with pytest.raises(RuntimeError, match="sample rate"):
        infer(load(model, create(backend)), inputs)
