"""The guard, which stands in for a native interpreter so that another can take over.

Its methods with capitals are the native object's, which the Python Interpreter and its signature
runners call.
"""

import operator
from collections.abc import Collection
from functools import partial
from types import SimpleNamespace
from typing import Any

from delegate.installing.attendant import FAILURES, Attendant, Voice, cause_of
from delegate.installing.history import History
from delegate.installing.inner_tensors import InnerTensors
from delegate.installing.outputs import TensorId
from delegate.installing.recipe import AddedDelegate, Native, Recipe
from delegate.installing.verdicts import SpeedVerdicts
from delegate.process import interrupts


class Guard(Attendant):
    """Passes a program's calls to our interpreter, or to a stock one if we fail or lose."""

    def __init__(
        self,
        native: Native,
        recipe: Recipe,
        gpu: AddedDelegate,
        verdicts: SpeedVerdicts | None,
        voice: Voice,
    ) -> None:
        # These go first, as the recipe holds the delegates that they use.
        self._native, self._viewed = native, list[Native]()
        self._recipe = recipe
        super().__init__(gpu, verdicts, voice)
        self._outputs = native.OutputIndices()
        self._inner = InnerTensors(recipe, gpu.options, native)
        if self._inner.kept:
            self._native = recipe.make(self._inner.kept)
        try:
            gpu.apply(self._native, recipe.preserves_all)
        except FAILURES as error:  # the interpreter has then dropped the program's delegates too
            interrupts.reraise(error)
            self._retire(recipe.make(self._inner.kept))
            voice.warn(cause_of(error))
        self._history = History(self._inner.inputs, gpu.has_state)
        self._hides_tensors = self.is_delegated and bool(gpu.report.partitions)
        self._note_preparation()

    def stand_in(self) -> Any:
        """The object that the Interpreter holds in the native object's place.

        The Interpreter counts its references, to learn whether the program has a view of a tensor.
        So it is not the guard, which a traceback's frames would refer to.
        """
        names = [name for name in dir(self._native) if not name.startswith("_")]
        methods = {x: getattr(self, x, None) or partial(self._pass_on, x) for x in names}
        return SimpleNamespace(**methods)

    def OutputIndices(self) -> Any:
        """The model's own outputs, without the inner tensors that are kept as outputs."""
        return self._outputs.copy()

    def ResizeInputTensor(self, index: int, shape: Any, strict: bool, subgraph: int = 0) -> None:
        try:
            before = self._native.TensorSize(index, subgraph)
        except ValueError:  # the resize has its own words for a wrong index
            before = None
        self._native.ResizeInputTensor(index, shape, strict, subgraph)
        self._history.note_resize(int(index), subgraph, before, shape)

    def AllocateTensors(self, *subgraph: int) -> None:
        self._inner.stock = None
        self._guarded("AllocateTensors", subgraph)
        self._history.note_allocation(subgraph)
        if not self._verdicts:
            self._line.make_if_certain()

    def SetTensor(self, index: int, value: Any, subgraph: int = 0) -> None:
        self._native.SetTensor(index, value, subgraph)
        self._history.note_write((int(index), subgraph))

    def ResetVariableTensors(self) -> None:
        self._native.ResetVariableTensors()
        self._history.note_reset()

    def Invoke(self, *arguments: int) -> None:
        subgraph, inner, history = arguments[0] if arguments else 0, self._inner, self._history
        if subgraph not in history.allocated:  # the native object has its own words for that
            return self._guarded("Invoke", arguments)
        if not arguments:  # the Interpreter has made sure that no view is left
            self._viewed.clear()
        inner.stock = None
        if self._hides_tensors and inner.wanted != inner.kept and history.can_replay(subgraph):
            self._keep_wanted(subgraph)
        if self._verdicts:
            self._measure(self._verdicts, arguments)
        if self._hides_tensors:
            history.note_call(self._native, subgraph)
        try:
            self._guarded("Invoke", arguments)
        except BaseException:
            history.note_failure(subgraph)
            raise
        self._note_answer()

    def GetTensor(self, index: int, subgraph: int = 0) -> Any:
        return self._source_of(index, subgraph).GetTensor(index, subgraph)

    def tensor(self, base: object, index: int, subgraph: int = 0) -> Any:
        try:
            source = self._source_of(index, subgraph)
            view = source.tensor(base, index, subgraph)
        finally:
            del base  # see stand_in
        if source is self._native:
            self._history.note_write((int(index), subgraph))
        if source not in self._viewed:
            self._viewed.append(source)  # a view must outlast a change of interpreter
        return view

    def _pass_on(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        return getattr(self._native, name)(*arguments, **keywords)

    def _source_of(self, index: int, subgraph: int) -> Native:
        """The interpreter that has a tensor's value."""
        if self._hides_tensors and subgraph in self._history.allocated:
            tensor = operator.index(index), subgraph
            if self._inner.is_hidden(tensor, self._native):
                return self._inner.source_of(tensor, self._native, self._history)
        return self._native

    def _guarded(self, name: str, arguments: tuple[int, ...]) -> None:
        try:
            getattr(self._native, name)(*arguments)
            return
        except FAILURES as error:
            interrupts.reraise(error)
            if not self._may_fall_back:
                raise
            cause = cause_of(error)
            try:
                stock = self._recipe.make(self._inner.wanted)
            except FAILURES as second:
                interrupts.reraise(second)
                raise RuntimeError(f"{cause}; no stock interpreter took over: {second}") from None
        self._history.restore(stock, self._native)
        getattr(stock, name)(*arguments)  # if this fails too, the fault is not ours, and we stay
        self._retire(stock)
        self._warn(cause)

    def _delegated(self, gpu: AddedDelegate, kept: Collection[TensorId]) -> Native:
        gpu.apply(native := self._recipe.make(kept), self._recipe.preserves_all)
        return native

    def _keep_wanted(self, subgraph: int) -> None:
        """Changes to an interpreter that keeps each tensor that the program has read."""
        inner = self._inner
        replay = partial(self._history.replay, original=self._native, skipping=subgraph)
        try:
            gpu = AddedDelegate(self.gpu.options)
            native = replay(self._delegated(gpu, inner.wanted))
        except FAILURES as error:
            interrupts.reraise(error)
            with interrupts.suppress(*FAILURES):
                self._retire(replay(self._recipe.make(inner.wanted)))
                self._warn(cause_of(error))
            inner.wanted = set(inner.kept)
            return
        self._native, inner.kept, earlier = native, frozenset(inner.wanted), self.gpu
        self.gpu = self._line.gpu = gpu
        earlier.close()

    def _measure(self, verdicts: SpeedVerdicts, arguments: tuple[int, ...]) -> None:
        """Times the model with and without the delegate, and drops the delegate if it loses.

        It times copies, as calls may change a model's state.
        """
        kept, restore = self._inner.kept, partial(self._history.restore, original=self._native)
        with interrupts.suppress(*FAILURES):  # the real call shows whose failure it is
            verdict = verdicts.judge(
                self.gpu,
                lambda gpu: partial(restore(self._delegated(gpu, kept)).Invoke, *arguments),
                lambda: partial(restore(self._recipe.make(kept)).Invoke, *arguments),
            )
            if verdict.is_loss:
                self._retire(restore(self._recipe.make(kept)), str(verdict))
        self._verdicts = None

    def _retire(self, stock: Native, line: str | None = None) -> None:
        self._native, self._hides_tensors = stock, False
        self._drop_delegate(line)
