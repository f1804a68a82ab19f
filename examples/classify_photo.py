"""Names what is in a photo, with an image classifier such as MobileNet.

python examples/classify_photo.py model.tflite labels.txt photo.jpg
"""

from typing import TextIO

import click
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from PIL import Image, ImageOps

from delegate import GpuBackend, GpuDelegateFactory, Options

FILE = click.Path(exists=True, dir_okay=False)


@click.command(help=__doc__)
@click.argument("model", type=FILE)
@click.argument("labels", type=click.File(encoding="utf-8-sig"))
@click.argument("photo", type=FILE)
def main(model: str, labels: TextIO, photo: str) -> None:
    with GpuDelegateFactory(Options(backend=GpuBackend.AUTO)).create() as gpu:
        interpreter = Interpreter(model, experimental_delegates=[gpu])
        interpreter.allocate_tensors()
        (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()

        _, height, width, _ = source["shape"]
        upright = ImageOps.exif_transpose(Image.open(photo)).convert("RGB")
        pixels = np.asarray(upright.resize((width, height)), np.float32)[np.newaxis]
        if source["dtype"] == np.float32:
            pixels = pixels / 127.5 - 1
        elif source["dtype"] == np.int8:
            pixels -= 128
        interpreter.set_tensor(source["index"], pixels.astype(source["dtype"]))
        interpreter.invoke()

        scale, zero_point = result["quantization"]
        scores = (interpreter.get_tensor(result["index"])[0] - float(zero_point)) * (scale or 1)
        print(f"on {gpu.report.device}")
    names = labels.read().rstrip().splitlines()
    if len(names) != len(scores):
        raise click.ClickException(f"{len(scores)} scores have {len(names)} labels")
    for index in np.argsort(-scores)[:3]:
        print(f"{scores[index]:.2f}  {names[index]}")


if __name__ == "__main__":
    main()
