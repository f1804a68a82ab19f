"""A network shaped like MobileNetV2 at half width, with seeded weights."""

from typing import Any

import numpy as np

from delegate.graph import Array, Tensor
from delegate.modelbuilder.builder import ModelBuilder

IMAGE_SIZE = 128
CLASSES = 100
# The expansion, output channels, repeats and first stride of each run of blocks.
BLOCKS = ((1, 8, 1, 1), (6, 16, 2, 2), (6, 16, 3, 2), (6, 32, 3, 2), (6, 80, 2, 2))


def build_mobilenet(seed: int = 0) -> bytes:
    model, random = ModelBuilder(), np.random.default_rng(seed)

    def weights(*shape: int, fan_in: int) -> Array:
        # Scaled so that activations neither die out nor all saturate.
        return random.normal(0, (1.5 / fan_in) ** 0.5, shape).astype(np.float32)

    def convolve(x: Tensor, channels: int, size: int = 1, **params: Any) -> Tensor:
        kernel = weights(channels, size, size, x.shape[3], fan_in=size * size * x.shape[3])
        return model.op("CONV_2D", x, kernel, weights(channels, fan_in=100), **params)

    x = convolve(model.input((1, IMAGE_SIZE, IMAGE_SIZE, 3)), 16, 3, stride=2, activation="RELU6")
    for expansion, channels, repeats, first_stride in BLOCKS:
        for stride in [first_stride] + [1] * (repeats - 1):
            wide = convolve(x, x.shape[3] * expansion, activation="RELU6") if expansion > 1 else x
            kernel, bias = (
                weights(1, 3, 3, wide.shape[3], fan_in=9),
                weights(wide.shape[3], fan_in=100),
            )
            wide = model.op(
                "DEPTHWISE_CONV_2D", wide, kernel, bias, stride=stride, activation="RELU6"
            )
            narrow = convolve(wide, channels)
            x = model.op("ADD", x, narrow) if narrow.shape == x.shape else narrow
    features = model.op("MEAN", convolve(x, 320, activation="RELU6"), [1, 2])
    logits = model.op("FULLY_CONNECTED", features, weights(CLASSES, 320, fan_in=320), None)
    model.output(model.op("SOFTMAX", logits))
    return model.build()
