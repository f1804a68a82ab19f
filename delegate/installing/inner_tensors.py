"""Lets a program read tensors from inside its model, which the delegate would fuse away.

A stock interpreter answers the first read, by repeating the program's calls. From the next call
on, the tensor is one of the model's outputs. The cache remembers that for later processes.
"""

import json

from delegate.installing.history import History
from delegate.installing.outputs import TensorId, inner_tensors
from delegate.installing.recipe import AddedDelegate, Native, Recipe
from delegate.options import Options
from delegate.process import interrupts
from delegate.runtime.cache import Cache

# A program that reads more is dumping the model, which must not slow every later program down.
MOST_REMEMBERED = 32

_known: dict[str, set[TensorId]] = {}  # for a process that has no cache


class InnerTensors:
    """The inner tensors that one interpreter's program has read, and those that it keeps."""

    def __init__(self, recipe: Recipe, options: Options, native: Native) -> None:
        self._recipe, self._options, self._cache = recipe, options, Cache(options)
        self._key = repr(("inner tensors", recipe.model.digest))
        self._found = set() if recipe.preserves_all else self._recall()
        self.kept = frozenset(self._found)  # those that the present interpreter has as outputs
        self.wanted = set(self._found)
        self.inputs, outputs = _io_tensors(native)
        self._io = self.inputs | outputs
        self._inner: dict[TensorId, bool] | None = {} if recipe.preserves_all else None
        self.stock: Native | None = None  # it has repeated the calls so far

    def is_hidden(self, tensor: TensorId, native: Native) -> bool:
        """Whether a tensor's value cannot be read from the delegated interpreter.

        Even a tensor that has memory may be hidden, as a later one can take that memory over.
        """
        if tensor in self._io or tensor in self.kept:
            return False
        if self._inner is None:
            self._inner = {}
            with interrupts.suppress(OSError, ValueError):  # the file has been overwritten
                subgraphs = {subgraph for _, subgraph in self._io}
                self._inner = inner_tensors(self._recipe.model.read(), subgraphs)
        if tensor not in self._inner:
            return False
        (index, subgraph), named = tensor, self._options.keep_tensors
        return not ((index in named and not subgraph) or native.TensorName(*tensor) in named)

    def source_of(self, tensor: TensorId, native: Native, history: History) -> Native:
        """An interpreter that has a hidden tensor's value."""
        if tensor not in self.wanted and self._inner and self._inner[tensor]:
            self.wanted.add(tensor)
            self._remember()
        if self.stock is None:
            if not history.can_replay():
                raise ValueError(
                    f"Tensor data is null: tensor {tensor[0]} is inside the part of the model that "
                    "the delegate runs, and the calls that made its value can no longer be "
                    "repeated. It is kept in each interpreter that is made from now on."
                )
            with interrupts.suppress(RuntimeError):  # the plain kernels lack some custom ops
                self.stock = history.replay(self._recipe.make_preserving(), native)
        if self.stock is None:
            with AddedDelegate(self._options) as gpu:
                gpu.apply(preserving := self._recipe.make_preserving(), True)
                self.stock = history.replay(preserving, native)
        return self.stock

    def _recall(self) -> set[TensorId]:
        stored = json.loads(bytes(self._cache.read(self._key) or b"[]"))
        return {(index, subgraph) for index, subgraph in stored} | _known.get(self._key, set())

    def _remember(self) -> None:
        if len(self.wanted) <= MOST_REMEMBERED + 1:
            is_dump = len(self.wanted) > MOST_REMEMBERED
            tensors = _known[self._key] = self._found if is_dump else self.wanted | self._recall()
            self._cache.write(self._key, [json.dumps(sorted(tensors)).encode()])


def _io_tensors(native: Native) -> tuple[set[TensorId], set[TensorId]]:
    """The inputs and the outputs of the main subgraph, and of each signature."""
    inputs = {(int(index), 0) for index in native.InputIndices()}
    outputs = {(int(index), 0) for index in native.OutputIndices()}
    for key, signature in native.GetSignatureDefs().items():
        subgraph = native.GetSubgraphIndexFromSignature(key)
        inputs.update((index, subgraph) for index in signature["inputs"].values())
        outputs.update((index, subgraph) for index in signature["outputs"].values())
    return inputs, outputs
