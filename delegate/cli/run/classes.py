"""Reads a classifier's scores."""

import logging
from collections.abc import Sequence
from functools import partial

import numpy as np

from delegate.cli.files.metadata import Labels
from delegate.cli.run import drawing
from delegate.cli.run.outputs import Finding, FindingContext, Output
from delegate.errors import InputError

log = logging.getLogger(__name__)

TOP = 5


def find_classes(outputs: Sequence[Output], context: FindingContext) -> Finding | None:
    sizes = {each: size for each in outputs if (size := _score_count(each, context))}
    if labels := context.labels:
        if not sizes:
            shapes = [list(each.value.shape) for each in outputs]
            raise InputError(
                f"--labels needs an output with a score for each class, a detector's boxes or a "
                f"segmenter's mask, and not {shapes}"
            )
        chosen = min(sizes, key=lambda each: abs(sizes[each] - max(labels) - 1))
        if sizes[chosen] != max(labels) + 1:
            raise miscounted(sizes[chosen], labels)
        return _finding(chosen, labels, outputs, context)
    for output in outputs:
        if output.labels and sizes.get(output) == max(output.labels) + 1:
            return _finding(output, output.labels, [output], context)
        if output.labels:
            log.warning(
                "the model's metadata has %d labels for %s, which has shape %s; they are not used",
                *(max(output.labels) + 1, output.name, list(output.value.shape)),
            )
    return None


def miscounted(scores: int, labels: Labels) -> InputError:
    return InputError(
        f"the model gives {scores} scores and the labels name {max(labels) + 1} classes, so the "
        'names would be wrong; one may have a "background" class that the other lacks'
    )


def _score_count(output: Output, context: FindingContext) -> int:
    """How many scores an output has, which is zero unless each call gives one vector."""
    shape = output.value.shape[len(context.shares) > 1 :]
    size = int(np.prod(shape))
    return size if output.is_numeric and size == max(shape, default=1) else 0


def _finding(
    output: Output, labels: Labels, explained: Sequence[Output], context: FindingContext
) -> Finding:
    """Lists the classes with the best scores.

    A long sound's scores are the mean over its length.
    """
    scores = np.average(output.real.reshape(len(context.shares), -1), 0, context.shares)
    best = np.argsort(-scores, kind="stable")[: context.top or TOP].tolist()
    best = [i for i in best if context.threshold is None or scores[i] >= context.threshold]
    top = [{"index": i, "label": labels.get(i, "?"), "score": scores[i].item()} for i in best]
    lines = [f"{each['score']:.4f}  {each['label']} ({each['index']})" for each in top]
    captions = [(f"{each['label']} {each['score']:.2f}", drawing.GREY) for each in top]
    draw = partial(drawing.captioned, context.photo, captions) if context.photo else None
    return Finding(explained, {"top": top}, lines or ["no class reaches the threshold"], draw)
