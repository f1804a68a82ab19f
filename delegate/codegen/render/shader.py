"""What GLSL and WGSL share: memory is arrays of 32-bit words, which hold any storage type."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from delegate.codegen.index import Index
from delegate.codegen.kernel import Access, Binding, Kernel, Storage
from delegate.codegen.render import portable_maths
from delegate.codegen.render.c_like import CLikeRenderer, memory_name
from delegate.codegen.scalars import ScalarType
from delegate.errors import RenderError
from delegate.symbolic import gcd
from delegate.targets.target import Limits

WORD_BYTES = 4
LANE_NAMES = "xyzw"


def _words_in_element(binding: Binding) -> int:
    """The width of an array's elements.

    An array of vectors lets one memory access move several words.
    """
    accesses = binding.accesses
    if binding.writable:  # writing part of a vector may rewrite all of it, over a neighbour's
        return next((n for n in (4, 2) if all(x.covers_whole(n * WORD_BYTES) for x in accesses)), 1)
    vectors = [each for each in accesses if each.covers_whole(2 * WORD_BYTES)]
    # Which half of an element a vector is must be known, or each word would be loaded alone.
    steps = (gcd(step) * x.view.storage.itemsize for x in vectors for _, step in x.index.terms)
    return math.gcd(4, *(step // WORD_BYTES for step in steps)) if vectors else 1


class ShaderRenderer(CLikeRenderer):
    rewrites = portable_maths.FOR_SHADERS
    word_types: ClassVar[Mapping[int, str]]  # by the number of words
    # A signed element is shifted to the word's top and back, which extends its sign.
    unpack: ClassVar[Mapping[Storage, str]]  # of a {word} and the element's first {bit}
    pack: ClassVar[Mapping[Storage, str]]  # an element, into the low bits of a word
    unpack_halves: ClassVar[str]  # both of a word's
    pack_halves: ClassVar[str]

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.width = {each: _words_in_element(each) for each in kernel.bindings + kernel.arrays}

    def skip_spare_groups(self) -> None:
        """Lets a kernel with more groups than one axis may hold be launched as whole rows.

        No other kernel has the branch, which makes V3D's compiler predicate all that follows it.
        """
        if self.kernel.sizes is None and self.kernel.groups > Limits.groups_per_axis:
            # A whole group returns or none of it, so a barrier may follow.
            self.emit(f"if (group >= {self.kernel.groups}) {{ return; }}")

    def array_of(self, array: Binding) -> tuple[str, int]:
        """The type and the number of the elements of the array that stands for some memory."""
        return self.word_types[self.width[array]], array.nbytes // WORD_BYTES // self.width[array]

    def type_name(self, type_: ScalarType, lanes: int) -> str:
        if lanes > len(LANE_NAMES):
            raise RenderError(self.language, f"a vector of {lanes} lanes")
        return super().type_name(type_, lanes)

    def vector(self, type_: ScalarType, lanes: int, elements: list[str]) -> str:
        return f"{self.type_name(type_, lanes)}({', '.join(elements)})"

    def store_word(self, binding: Binding, word: str, value: str) -> None:
        self.emit(f"{word} = {value};")

    @abstractmethod
    def atomic(self, function: str, word: str, value: str) -> None: ...

    def swizzle(self, vector: str, start: int, lanes: int) -> str:
        return f"{vector}.{LANE_NAMES[start : start + lanes]}"

    def load(self, access: Access) -> str:
        storage, lanes = access.view.storage, access.lanes
        if storage is Storage.FLOAT16 and access.covers_whole(WORD_BYTES):
            words = (self._read(access, lane)[0] for lane in range(0, lanes, 2))
            return self.vector(storage.arithmetic, lanes, [*map(self.unpack_halves.format, words)])
        elements = [
            self.unpack[storage].format(word=word, bit=bit)
            for word, bit in (self._read(access, lane) for lane in range(lanes))
        ]
        return self.vector(storage.arithmetic, lanes, elements)

    def store(self, access: Access, value: str) -> None:
        storage, binding, lanes = access.view.storage, access.view.binding, access.lanes
        per_word, bits = WORD_BYTES // storage.itemsize, storage.itemsize * 8
        elements = [self.swizzle(value, lane, 1) if lanes > 1 else value for lane in range(lanes)]
        packed = [self.pack[storage].format(element) for element in elements]
        if not access.covers_whole(WORD_BYTES):
            # Shaders have no byte stores, and other threads own the rest of the word.
            for lane in range(lanes):
                word, _, bit = self._locate(access, lane)
                self.atomic("atomicAnd", word, f"~({(1 << bits) - 1}u << {bit})")
                self.atomic("atomicOr", word, f"{packed[lane]} << {bit}")
            return
        words = [
            self.pack_halves.format(self.swizzle(value, lane, 2))
            if storage is Storage.FLOAT16
            else " | ".join(f"({packed[lane + i]} << {i * bits}u)" for i in range(per_word))
            for lane in range(0, lanes, per_word)
        ]
        width = self.width[binding]
        for first in range(0, len(words), width):
            joined = f"{self.word_types[width]}({', '.join(words[first : first + width])})"
            self.store_word(binding, self._locate(access, first * per_word)[0], joined)

    def _read(self, access: Access, lane: int) -> tuple[str, str]:
        """The word that holds a lane, and the bit of it at which the lane starts."""
        element, word, bit = self._locate(access, lane)
        binding = access.view.binding
        if binding.writable or word.startswith("["):
            return element + word, bit
        # A compiler drops the words that no lane uses.
        return self.temporary(self.word_types[self.width[binding]], element) + word, bit

    def _locate(self, access: Access, lane: int) -> tuple[str, str, str]:
        """A lane's element of the array, its word in that, and its first bit in the word."""
        itemsize, binding = access.view.storage.itemsize, access.view.binding
        word, within = divmod(access.index + lane, WORD_BYTES // itemsize)
        element, part = divmod(word, self.width[binding])
        bit = f"{self.word_types[1]}({self._index(within * (8 * itemsize))})"
        picked = f"[{self._index(part)}]" if part.terms else f".{LANE_NAMES[part.offset]}"
        picked = picked if self.width[binding] > 1 else ""
        return f"{memory_name(binding)}[{self._index(element)}]", picked, bit

    def _index(self, index: Index) -> str:
        return self.name(index.value)
