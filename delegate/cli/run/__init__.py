"""`delegate run`: runs a model on files, and shows what it found."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from delegate import Options, load_delegate
from delegate.cli.files.inputs import InputFiles, input_flags
from delegate.cli.files.media import Normalisation
from delegate.cli.files.metadata import read_labels, read_metadata
from delegate.cli.framework import Exit, Result, delegate_options, subcommand, threads_of, was_given
from delegate.cli.output import Block
from delegate.cli.run.boxes import find_boxes
from delegate.cli.run.classes import TOP, find_classes
from delegate.cli.run.masks import find_mask, find_picture
from delegate.cli.run.outputs import FindingContext, SampleRunner
from delegate.cli.run.saving import Saver
from delegate.cli.run.yolo import find_yolo
from delegate.cli.workload import one_workload, workload_flags
from delegate.errors import InputError
from delegate.measuring import interpreters
from delegate.measuring.interpreters import read_model
from delegate.progress import counted

FINDERS = find_yolo, find_boxes, find_mask, find_classes, find_picture


@subcommand(
    "classifier.tflite --input cat.jpg",
    "detector.tflite --input street.jpg --labels labels.txt --output boxes.png",
    "yolo11n-seg.tflite --input street.jpg --output objects.png",
    "segmenter.tflite --input photos/ --output masks/",
    "listener.tflite --input bird.wav --sample-rate 48000",
    "model.tflite --input ids.npy mask.npy --output results.npz",
)
@input_flags
@workload_flags
@click.option("--labels", type=click.Path(path_type=Path), help="Class names, one on each line.")
@click.option("--top", type=click.IntRange(1), default=TOP, help="How many classes to print.")
@click.option(
    "--threshold", type=float, help="The lowest score to show; for boxes, 0.5, or YOLO's 0.25."
)
@click.option(
    "--output",
    type=click.Path(),
    help="A .png to draw the result in, an .npz for the outputs, or a folder for several.",
)
@delegate_options
def run(
    model: str,
    paths: tuple[Path, ...],
    more: tuple[Path, ...],
    mean: str | None,
    std: str | None,
    sample_rate: int | None,
    shapes: tuple[str, ...],
    signature: str | None,
    labels: Path | None,
    top: int,
    threshold: float | None,
    output: str | None,
    options: Options,
) -> Result:
    """Runs MODEL on files or a folder, and shows its classes, its boxes or its mask.

    Labels, normalisation and the sample rate come from the model's metadata, unless flags give
    them. With neither, a float input gets a photo from -1 to 1, and an 8-bit one its pixels.
    """
    content, names = read_model(model), read_labels(labels) if labels else None
    workload, given = one_workload(content, signature, shapes), [*paths, *more]
    metadata, most = read_metadata(workload), top if was_given("top") else None
    files = InputFiles(workload.inputs, metadata, Normalisation(mean, std), sample_rate)
    batch = files.batch(given)
    sources = [Path(model), *given, *(batch or ()), *filter(None, [labels])]
    saver = Saver(output, [*batch] if batch else None, sources) if output else None

    def answer(source: Path, own_files: list[Path]) -> Result:
        sample = files.read(own_files)
        outputs = runner.run(sample)
        context = FindingContext(
            names, most, threshold, sample.shares, sample.photo, sample.photo_shape, metadata.export
        )
        finding = next(filter(None, (find(outputs, context) for find in FINDERS)), None)
        data: dict[str, Any] = {"outputs": [each.summary() for each in outputs]}
        explained = finding.explained if finding else ()
        text: list[Block] = [str(each) for each in outputs if each not in explained]
        if finding:
            data, text = data | finding.data, [*finding.lines, *text]
        if saver:
            data["saved"] = str(saver.save(source, outputs, finding))
        return Result(data, text)

    with load_delegate(options) as gpu:
        parsed = interpreters.parse(content, threads_of(options), [gpu])
        runner = SampleRunner(workload, metadata, parsed, labelled=bool(names))
        result = _each(batch, answer) if batch else answer([*given, Path(model)][0], given)
        return replace(result, data={"report": gpu.report.to_dict(), **result.data})


def _each(batch: dict[Path, list[Path]], answer: Callable[[Path, list[Path]], Result]) -> Result:
    """Answers for each file of a batch. A bad file costs only its own result."""
    entries, text, code = [], list[Block](), Exit.OK
    for source, own_files in counted(batch.items(), "running file"):
        try:
            result = answer(source, own_files)
        except (InputError, OSError) as error:
            result, code = Result({"error": str(error)}, [f"error: {error}"]), Exit.BAD_INPUT
        entries.append({"file": str(source), **result.data})
        text += [f"{source}:", *(f"  {line}" for line in result.text)]
    return Result({"files": entries}, text, code)
