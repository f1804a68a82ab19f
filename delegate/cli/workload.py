"""What a subcommand runs: one signature of a model, with a shape for each input."""

import logging
import math
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import click
import numpy as np

from delegate.cli.framework import with_flags
from delegate.errors import InputError
from delegate.graph import Array, Shape
from delegate.measuring import interpreters
from delegate.measuring.interpreters import Detail, SignatureView, view_of

log = logging.getLogger(__name__)

MOST_ELEMENTS = 2**31 - 1  # the interpreter counts in 32 bits
SIZES = re.compile(r"\d+(?:(?:\s*[,xX*]\s*|\s+)\d+)*")


class ShapeError(InputError):
    """An error in the shapes or the signature that were asked for, and not in any backend."""


def workload_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the function's `shapes` and `signature`."""
    return with_flags(
        function,
        click.option(
            "--shape",
            "shapes",
            multiple=True,
            metavar="[NAME=]N,N",
            help="An input's shape. Repeat it for each free input.",
        ),
        click.option("--signature", metavar="KEY", help="Use only this signature."),
    )


@dataclass(frozen=True)
class Workload:
    content: bytes
    signature: str | None  # None is the main graph
    subgraph: int
    inputs: Sequence[Detail]  # a shape that was given is no longer free here
    reshaped: bool = False

    def seeded_inputs(self, seed: int = 0) -> list[Array]:
        return interpreters.seeded_inputs(self.inputs, seed)

    def allocate(self, interpreter: Any) -> Any:
        """Allocates the workload's part of a parsed model, and gives it ready to run."""
        view = view_of(interpreter, self.signature)
        interpreters.allocate(view, [tuple(each["shape"]) for each in self.inputs])
        return view

    @contextmanager
    def explained(self, inputs: Sequence[Array] | None = None, runs: bool = True) -> Iterator[None]:
        """Blames the shapes for a failure, if they are in doubt and the stock kernels fail too.

        Without `inputs`, a free axis has the size that the file stores, which is just 1. That
        is worth a warning at least, and no more if nothing `runs`.
        """
        free = [each for each in self.inputs if needs_shape(each)]
        try:
            yield
        except RuntimeError as error:
            if not (free or self.reshaped) or not (cause := self._stock_failure(inputs)):
                raise
            if free and inputs is None:
                raise ShapeError(_request(free)) from error
            shapes = [list(each.shape) for each in inputs or self.seeded_inputs()]
            raise ShapeError(f"the model does not run on the shapes {shapes}: {cause}") from error
        if free and inputs is None:
            # Our kernels give an empty answer at some sizes that the stock ones refuse.
            if runs and self._stock_failure(None):
                raise ShapeError(_request(free))
            log.warning("%s; for now each free axis has size 1", _request(free))

    def _stock_failure(self, inputs: Sequence[Array] | None) -> str | None:
        """The stock kernels' error on these inputs, if they fail.

        XNNPACK's failures give no cause, so the plain kernels go first.
        """
        inputs = inputs or self.seeded_inputs()
        shapes = [each.shape for each in inputs]
        try:
            for xnnpack in (False, True):
                stock = interpreters.load(self.content, 1, (), xnnpack, shapes, self.signature)
                interpreters.infer(stock, inputs)
        except RuntimeError as error:
            return None if "unresolved custom op" in str(error) else " ".join(str(error).split())
        return None


def workloads(content: bytes, signature: str | None, shapes: Sequence[str]) -> list[Workload]:
    """A workload for the signature that is named, or else for each, with the main graph first."""
    interpreter = interpreters.parse(content)
    keys = [signature] if signature else list(interpreter.get_signature_list())
    try:
        views = {key: SignatureView(interpreter, key) for key in keys}
    except InputError as error:
        raise ShapeError(str(error)) from None
    found = [Workload(content, key, x.subgraph, x.get_input_details()) for key, x in views.items()]
    found.sort(key=lambda each: each.subgraph)
    if not signature and (len(found) < 2 or found[0].subgraph):
        found = [main_graph(content, interpreter), *(each for each in found if each.subgraph)]
    return with_shapes(found, shapes)


def one_workload(content: bytes, signature: str | None, shapes: Sequence[str]) -> Workload:
    """The workload for the signature that is named, or else for the main graph."""
    if signature:
        return workloads(content, signature, shapes)[0]
    return with_shapes([main_graph(content, interpreters.parse(content))], shapes)[0]


def main_graph(content: bytes, interpreter: Any) -> Workload:
    """The workload for a model's main graph.

    Its inputs also answer to the names that a signature gives them.
    """
    views = [SignatureView(interpreter, key) for key in interpreter.get_signature_list()]
    details = [each for view in views if not view.subgraph for each in view.get_input_details()]
    aliases = {each["index"]: each["name"] for each in details}
    inputs = [{**x, "alias": aliases.get(x["index"])} for x in interpreter.get_input_details()]
    return Workload(content, None, 0, inputs)


def with_shapes(found: list[Workload], flags: Sequence[str]) -> list[Workload]:
    """Gives the workloads the shapes that the --shape flags ask for.

    A named shape goes to every input of that name. The others fill the free inputs in order.
    """
    given = list(map(_parse, flags))
    named = {name: shape for name, shape in given if name}
    unnamed = [shape for name, shape in given if not name]
    everything = [detail for workload in found for detail in workload.inputs]
    for name in named:
        if not any(name in (each["name"], each["alias"]) for each in everything):
            names = list(dict.fromkeys(each["name"] for each in everything))
            raise ShapeError(f"the model has no input {name!r}; it has {names}")
    shaped = []
    for workload in found:
        shapes = [named.get(each["name"]) or named.get(each["alias"]) for each in workload.inputs]
        rest = [position for position, shape in enumerate(shapes) if not shape]
        waiting = [at for at in rest if -1 in workload.inputs[at]["shape_signature"]] or rest
        if unnamed and len(unnamed) != len(waiting):
            names = [workload.inputs[position]["name"] for position in waiting]
            raise ShapeError(
                f"the shapes without names ({len(unnamed)}) do not pair up with the inputs "
                f"{names}; write --shape NAME=N,N"
            )
        for position, shape in zip(waiting, unnamed, strict=False):
            shapes[position] = shape
        inputs = list(map(_resized, workload.inputs, shapes))
        shaped.append(replace(workload, inputs=inputs, reshaped=any(shapes)))
    return shaped


def _parse(flag: str) -> tuple[str, Shape]:
    name, _, text = flag.rpartition("=")
    sizes = text.strip().strip("[]()").strip().removesuffix(",")
    shape = tuple(map(int, re.findall(r"\d+", sizes))) if SIZES.fullmatch(sizes) else ()
    if not shape or not 0 < math.prod(shape) <= MOST_ELEMENTS:
        raise ShapeError(
            f"--shape takes positive sizes, as in 1,1280 or NAME=1,1280, that make up to "
            f"{MOST_ELEMENTS:,} elements, and not {flag!r}"
        )
    return name.strip(), shape


def _resized(detail: Detail, shape: Shape | None) -> Detail:
    if not shape:
        return detail
    if len(shape) != len(stored := detail["shape_signature"].tolist()):
        raise ShapeError(
            f"the input {detail['name']!r} has shape {stored}, so it takes {len(stored)} sizes, "
            f"and not {list(shape)}"
        )
    return {**detail, "shape": np.array(shape), "shape_signature": np.array(shape)}


def needs_shape(detail: Detail) -> bool:
    """Whether an input has a free axis that the user should size.

    A free batch axis does not count: any model runs on a batch of one.
    """
    signature = detail["shape_signature"].tolist()
    return -1 in (signature[1:] or signature)


def _request(free: Sequence[Detail]) -> str:
    def flag(detail: Detail) -> str:
        sizes = ("N" if size < 0 else str(size) for size in detail["shape_signature"])
        return "--shape " + shlex.quote(f"{detail['name']}={','.join(sizes)}")

    inputs = " and ".join(f"{x['name']!r} {x['shape_signature'].tolist()}" for x in free)
    subject = f"inputs {inputs} need shapes" if free[1:] else f"input {inputs} needs a shape"
    return f"the free {subject}; give {' '.join(map(flag, free))}"
