"""`delegate run`: runs a model on files."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np

from delegate import Options, load_delegate
from delegate.cli.framework import Result, delegate_options, subcommand, threads_of
from delegate.cli.inputs import InputFiles, input_flags
from delegate.cli.labels import read_labels
from delegate.cli.output import Block
from delegate.cli.photos import Normalisation
from delegate.errors import InputError
from delegate.graph import Array
from delegate.measuring import interpreters
from delegate.measuring.model_file import read_model

SHOWN_VALUES = 8


@subcommand(
    "model.tflite --input cat.jpg --labels labels.txt",
    "model.tflite --input cat.jpg --mean 0 --std 255 --backend opencl",
    "model.tflite --input ids.npy mask.npy --output results.npz",
)
@input_flags
@click.option("--labels", type=click.Path(path_type=Path), help="Class names, one on each line.")
@click.option("--top", type=click.IntRange(1), default=5, help="How many classes to print.")
@click.option("--output", type=click.Path(path_type=Path), help="Save the outputs in this .npz.")
@delegate_options
def run(
    model: str,
    paths: tuple[Path, ...],
    more: tuple[Path, ...],
    mean: str | None,
    std: str | None,
    labels: Path | None,
    top: int,
    output: Path | None,
    options: Options,
) -> Result:
    """Runs MODEL once, and prints or saves its outputs.

    A photo is turned upright and resized. By default a float input gets values from -1 to 1, and
    an 8-bit one the pixels themselves.
    """
    content, names = read_model(model), read_labels(labels) if labels else None
    given = [*paths, *more]
    if output and output.exists() and any(map(output.samefile, [model, *given, labels or model])):
        raise InputError(f"--output would overwrite {output}, which is being read")
    files = InputFiles(given, Normalisation(mean, std))
    inputs = files.read(interpreters.parse(content).get_input_details())
    with load_delegate(options) as gpu:
        shapes = [value.shape for value in inputs]
        interpreter = interpreters.load(content, threads_of(options), [gpu], shapes=shapes)
        values, details = interpreters.infer(interpreter, inputs), interpreter.get_output_details()
        report = gpu.report
    results = _by_name(details, values)
    if output:
        _save(output, results)
    summaries = [_summary(name, value) for name, value in results.items()]
    data = {"report": report.to_dict(), "outputs": summaries}
    text: list[Block] = [
        f"{each['name']}: {each['dtype']} {each['shape']} {each['first_values']}"
        for each in summaries
    ]
    if names is not None:
        data["top"] = classes = _top_classes(details, values, names, top)
        text = [f"{each['score']:.4f}  {each['label']} ({each['index']})" for each in classes]
    return Result(data, text)


def _by_name(details: list[dict[str, Any]], values: list[Array]) -> dict[str, Array]:
    names = [detail["name"] for detail in details]
    unique = [x if x and names.count(x) == 1 else f"{x}_{i}" for i, x in enumerate(names)]
    return dict(zip(unique, values, strict=True))


def _save(path: Path, results: Mapping[str, Array]) -> None:
    # np.savez takes the names as keywords, and would misread an output called "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in results.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, value)


def _summary(name: str, value: Array) -> dict[str, Any]:
    first = value.ravel()[:SHOWN_VALUES]
    shown = first.tolist() if value.dtype.kind in "biu" else list(map(str, first))
    if value.dtype.kind == "f":
        shown = [float(f"{number:.6g}") for number in first]
    return {"name": name, "dtype": str(value.dtype), "shape": [*value.shape], "first_values": shown}


def _top_classes(
    details: list[dict[str, Any]], values: list[Array], names: dict[int, str], count: int
) -> list[dict[str, Any]]:
    classes = max(names) + 1
    vectors = [i for i, x in enumerate(values) if x.size > 0 and x.size == max(x.shape, default=1)]
    if not vectors:
        shapes = [list(value.shape) for value in values]
        raise InputError(f"--labels needs an output with a score for each class, not {shapes}")
    chosen = min(vectors, key=lambda position: abs(values[position].size - classes))
    scale, zero_point = details[chosen]["quantization"]
    scores = (values[chosen].ravel().astype(np.float64) - zero_point) * (scale or 1)
    if scores.size != classes:
        raise InputError(
            f"the model gives {scores.size} scores and the labels name {classes} classes, so the "
            'names would be wrong; one may have a "background" class that the other lacks'
        )
    best = np.argsort(-scores, kind="stable")[:count].tolist()
    return [{"index": i, "label": names.get(i, "?"), "score": scores[i].item()} for i in best]
