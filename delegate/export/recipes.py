"""The book of recipes by which a library makes its constants from the app's own model.

Each CPU level and GPU family packs weights in its own way. A library so holds no packed copy, but
the steps that made each. docs/executable.md has the format, and library/packing.c follows it.
"""

import itertools
import logging
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

import numpy as np

from delegate.executable.weights import Blob, digest_of
from delegate.export.packing.recipe import Recipe, UnfitError, follow
from delegate.export.packing.record import Part, Record, View
from delegate.export.packing.tracing import recipe_for
from delegate.graph import Array, provenance
from delegate.graph.provenance import Step
from delegate.runtime.weight_store import WeightFiles

log = logging.getLogger(__name__)

LONGEST_WITHOUT_RECIPE = 32  # bytes. A recipe and its source would take as many.
BYTES_OF_A_STEP = 16  # roughly, less its tables


class RecipeBook:
    """The recipes for the constants of one model, over all its targets and plans.

    `content` is the very object that the interpreter was given, as constants are known by address.
    """

    def __init__(self, content: bytes) -> None:
        self.sources: list[tuple[int, int]] = []  # the offset and size of what is read of the file
        self.literal_bytes = 0  # of constants and tables that lie in the book as they are
        self.keep = WeightFiles(None).keep
        self._file = np.frombuffer(content, np.uint8)
        self._record = Record(self._file)
        self._entries: list[bytes] = []
        self._numbers: dict[Recipe, int] = {}
        self._by_digest: dict[str, Recipe] = {}

    def recording(self) -> AbstractContextManager[None]:
        """The block in which this thread reads and compiles the model."""
        return provenance.recording(self._record)

    def add(self, blob: Blob | Array) -> int:
        """The number of a recipe that gives these bytes, or an array's in row-major order."""
        array = blob if isinstance(blob, np.ndarray) else np.frombuffer(blob, np.uint8)
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if (digest := digest_of([content.data])) not in self._by_digest:
            parts = self._record.parts_of(digest) or [Part(len(content), None)]
            if view := self._record.view_of(array):
                parts = [Part(len(content), view)] if len(parts) == 1 else parts
            with provenance.recording(None):
                self._by_digest[digest] = self._joined(content, parts)
        return self._number(self._by_digest[digest])

    def lies_in_file(self, array: Array) -> bool:
        view = self._record.view_of(array)
        return view is not None and view.of.step is Step.SOURCE

    def add_source(self, array: Array) -> int:
        """The number of the source for a contiguous array that lies in the file."""
        self.sources.append((array.ctypes.data - self._file.ctypes.data, array.nbytes))
        return len(self.sources) - 1

    def serialise(self) -> bytes:
        first = 4 * (len(self._entries) + 1)
        offsets = itertools.accumulate(map(len, self._entries[:-1]), initial=first)
        table = [len(self._entries), *itertools.islice(offsets, len(self._entries))]
        return b"".join([*(each.to_bytes(4, "little") for each in table), *self._entries])

    def _joined(self, content: Array, parts: list[Part]) -> Recipe:
        recipes, start = list[Recipe](), 0
        for nbytes, view in [*parts, Part(len(content) - sum(x.nbytes for x in parts), None)]:
            if nbytes:
                recipes.append(self._part(content[start : start + nbytes], view))
            start += nbytes
        if len(recipes) < 2:
            return recipes[0] if recipes else Recipe.literal(b"")
        return Recipe(Step.JOIN, len(content), tuple(recipes))

    def _part(self, content: Array, view: View | None) -> Recipe:
        """The shortest recipe that is found to give exactly this content."""
        if content[0] == content[-1] and (content == content[0]).all():
            return Recipe(Step.FILL, len(content), (), (int(content[0]),))
        if (digest := digest_of([content.data])) not in self._by_digest:
            recipe = self._traced(content, view) if view else None
            self._by_digest[digest] = recipe or Recipe.literal(content.tobytes())
        return self._by_digest[digest]

    def _traced(self, content: Array, view: View) -> Recipe | None:
        if len(content) <= LONGEST_WITHOUT_RECIPE:
            return None
        try:
            recipe = recipe_for(view)
            if not np.array_equal(follow(recipe, self._file), content):
                raise UnfitError("it gives other bytes")
        except UnfitError as reason:
            log.debug("keeping %d bytes in place of their recipe, as %s", len(content), reason)
            return None
        # A literal input costs as much as its result does, but other targets can then share it.
        return recipe if self._cost(recipe) < 1.25 * len(content) else None

    def _cost(self, recipe: Recipe) -> int:
        """About how many bytes a recipe would add to the book."""
        if recipe in self._numbers:
            return 0
        tables = sum(len(x) for x in recipe.tables if Recipe.literal(x) not in self._numbers)
        return BYTES_OF_A_STEP + tables + sum(map(self._cost, recipe.inputs))

    def _number(self, recipe: Recipe) -> int:
        if recipe not in self._numbers:
            entry = self._entry(recipe)
            self._numbers[recipe] = len(self._entries)
            self._entries.append(entry)
        return self._numbers[recipe]

    def _entry(self, recipe: Recipe) -> bytes:
        head = [recipe.step, recipe.nbytes, len(recipe.inputs), *map(self._number, recipe.inputs)]
        if recipe.step is Step.LITERAL:
            self.literal_bytes += recipe.nbytes
            return bytes(_encoded(head)) + recipe.tables[0]
        if recipe.step is Step.SOURCE:
            self.sources.append((recipe.numbers[0], recipe.nbytes))
            return bytes(_encoded([*head, len(self.sources) - 1]))
        parameters = [
            self._number(Recipe.literal(each)) if isinstance(each, bytes) else each
            for each in recipe.parameters
        ]
        return bytes(_encoded([*head, *parameters]))


def _encoded(numbers: Iterable[int]) -> Iterator[int]:
    """The bytes of some integers, in zigzag LEB128."""
    for number in numbers:
        rest = 2 * number if number >= 0 else -2 * number - 1
        while rest >= 128:
            yield rest & 127 | 128
            rest >>= 7
        yield rest
