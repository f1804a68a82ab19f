"""`delegate export`: writes a native library for some models, with no Python in it."""

import logging
import re
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import click

from delegate.cli.framework import Result, subcommand
from delegate.cli.output import Block
from delegate.cli.workload import ShapeError, Workload, needs_shape, with_shapes, workloads
from delegate.errors import BackendUnavailableError, InputError
from delegate.export import android_archive
from delegate.export.entries import Entry, Shapes
from delegate.export.platforms import PLATFORMS
from delegate.gpu_backend import GpuBackend
from delegate.measuring.interpreters import parse, read_model

log = logging.getLogger(__name__)

ARCHIVE = "android"  # the target that gives an AAR
BACKENDS = ("opencl", "opengl", "cpu")
RANGE = re.compile(r"(\d+)\s*(?:-|\u2013|\.\.)\s*(\d+)")


@subcommand(
    "model.tflite --target android --output model.aar",
    "model.tflite --target android-arm64 --output libmodel.so --backend opencl",
    "speech.tflite --target linux-arm64 --output libspeech.so --shape 1,20-200,20",
    "a.tflite b.tflite --target linux-x86_64 --output libtensorflowlite_c.so --standalone",
)
@click.argument("models", nargs=-1, required=True)
@click.option(
    "--target", type=click.Choice([ARCHIVE, *PLATFORMS], case_sensitive=False), required=True
)
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), required=True)
@click.option("--standalone", is_flag=True, help="Take the place of libtensorflowlite_c.so.")
@click.option(
    "--backend",
    "backends",
    type=click.Choice(BACKENDS, case_sensitive=False),
    multiple=True,
    default=BACKENDS,
    help="Hold only these kernels, besides the CPU's. Repeatable.",
)
@click.option("--fp16", is_flag=True, help="Allow precision loss.")
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    metavar="[NAME=]N,N-N",
    help="An input's shape, in which an axis may be a range. Repeat it for each free input.",
)
@click.option("--signature", "signatures", multiple=True, metavar="KEY", help="Only these.")
def export(
    models: tuple[str, ...],
    target: str,
    output: Path,
    standalone: bool,
    backends: tuple[str, ...],
    fp16: bool,
    shapes: tuple[str, ...],
    signatures: tuple[str, ...],
) -> Result:
    """Writes a native library that runs MODELS, for apps and programs with no Python.

    It is a delegate for TFLite and an accelerator for LiteRT. It holds code, and takes the weights
    from the very same .tflite files when it runs. The target `android` gives an AAR, with Java.
    """
    try:
        from delegate.export import exporter, linking
    except ImportError as error:
        raise BackendUnavailableError(f"exporting needs llvmlite: {error}") from None
    contents = list(map(read_model, models))
    if output.suffix == ".tflite" or (output.exists() and any(map(output.samefile, models))):
        raise InputError(f"--output names the library, such as libmodel.so, and not {output}")
    is_archive = target == ARCHIVE
    if is_archive != (output.suffix.lower() == ".aar"):
        raise InputError(
            f"an .aar file and --target {ARCHIVE} go together, and {output} is for {target}"
        )
    if is_archive and standalone:
        raise InputError(
            "an AAR is a delegate for the app's own TFLite, so it cannot be --standalone"
        )
    targets = list(android_archive.ABIS) if is_archive else [target]
    toolchains = {name: linking.Toolchain(PLATFORMS[name]) for name in targets}
    classes = android_archive.compile_classes() if is_archive else b""
    names, chosen = [Path(path).name for path in models], [*map(GpuBackend.parse, backends)]
    requests = [*map(exporter.Request, names, contents, entries_of(contents, signatures, shapes))]
    output.parent.mkdir(parents=True, exist_ok=True)
    # A program that has the old library loaded would crash if its file were written over.
    with tempfile.TemporaryDirectory(dir=output.parent) as folder:
        libraries, own_name = {}, android_archive.LIBRARY if is_archive else output.name
        for name, toolchain in toolchains.items():
            made, summaries = exporter.export(requests, PLATFORMS[name], fp16, standalone, chosen)
            libraries[name] = toolchain.link(replace(made, has_java=is_archive), own_name)
        content = android_archive.pack(classes, libraries) if is_archive else libraries[target]
        nbytes = (written := Path(folder, "library")).write_bytes(content)
        written.replace(output)
    text: list[Block] = []
    for each in summaries:
        text.append(f"{each.name}: {each.nodes_taken} of {each.node_count} nodes")
        text += (f"  {key or 'inputs'}: {listed}" for key, listed in each.shapes.items())
        text += (f"  left node {x.index} ({x.op}): {x.reason}" for x in each.left)
    levels = [name for name in BACKENDS[:-1] if name in backends]
    levels += (level for name in targets for level in PLATFORMS[name].processors)
    text.append(f"wrote {output}: {nbytes:,} bytes, for {target} ({', '.join(levels)})")
    data = {"output": str(output), "target": target, "bytes": nbytes, "levels": levels}
    return Result({**data, "models": list(map(asdict, summaries))}, text)


def entries_of(
    contents: Sequence[bytes], signatures: Sequence[str], flags: Sequence[str]
) -> list[list[Entry]]:
    """Each model's entries. A name, of an input or of a signature, counts in the models with it."""
    stored = [_chosen(content, signatures) for content in contents]
    everything = [workload for own in stored for workload in own]
    for key in set(signatures).difference(workload.signature for workload in everything):
        raise ShapeError(f"there is no signature {key!r}; see delegate inspect")
    strays = [flag for flag in flags if not any(_is_for(flag, own) for own in stored)]
    return [_with_ranges(own, [x for x in flags if _is_for(x, own)] + strays) for own in stored]


def _chosen(content: bytes, signatures: Sequence[str]) -> list[Workload]:
    """The named signatures, or all that the model has if it has none of those."""
    keys = [key for key in parse(content).get_signature_list() if key in signatures]
    return [workloads(content, key, ())[0] for key in keys] or workloads(content, None, ())


def _is_for(flag: str, model: Sequence[Workload]) -> bool:
    name = flag.rpartition("=")[0].strip()
    return not name or any(name in (x["name"], x["alias"]) for each in model for x in each.inputs)


def _with_ranges(stored: list[Workload], flags: Sequence[str]) -> list[Entry]:
    for flag in flags:
        if any(int(low) > int(high) for low, high in RANGE.findall(flag.rpartition("=")[2])):
            raise ShapeError(f"a range goes from low to high, as in 1,20-200,20, and not {flag!r}")
    lows, highs = (with_shapes(stored, [_end(x, end) for x in flags]) for end in (r"\1", r"\2"))
    entries = []
    for own, low, high in zip(stored, lows, highs, strict=True):
        for detail in filter(needs_shape, low.inputs):
            name, shape = detail["name"], detail["shape"].tolist()
            log.warning("the free input %r will take only %s; --shape gives it more", name, shape)
        indices = tuple(int(detail["index"]) for detail in own.inputs)
        shapes = map(_shapes_of, (own, low, high))
        entries.append(Entry(own.signature, own.subgraph, indices, *shapes))
    return entries


def _end(flag: str, group: str) -> str:
    """A --shape flag with one end of each range in that range's place."""
    name, separator, sizes = flag.rpartition("=")
    return name + separator + RANGE.sub(group, sizes)


def _shapes_of(workload: Workload) -> Shapes:
    return tuple(tuple(detail["shape"].tolist()) for detail in workload.inputs)
