"""The native delegate: the callbacks through which the interpreter reaches Python.

The native interpreter can outlive every Python object. So the callbacks and the delegate
structs are never freed, and the callbacks find their state by integer handle.
"""

import _thread
import ctypes
import itertools
import logging
import sys
import weakref
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_int, c_size_t, c_void_p
from typing import Any, Protocol

from delegate.errors import DeviceError, ModelError
from delegate.lifetime import immortal
from delegate.partition import Claim, Subset
from delegate.session import Session
from delegate.tflite import capi
from delegate.tflite.kernel import DelegateKernel
from delegate.tflite.subgraph import InterpreterError, Subgraph, read_subset

log = logging.getLogger(__name__)

INIT_FAILED = ctypes.c_void_p(-1).value


class Owner(Protocol):
    """The delegate's Python side."""

    def claim(self, subgraph: Subgraph) -> Claim: ...

    def open_session(self, subgraph: Subgraph, claim: Claim, subset: Subset) -> Session: ...


_handles = itertools.count(1)
_owners: weakref.WeakValueDictionary[int, Owner] = weakref.WeakValueDictionary()
_kernels: dict[int, DelegateKernel] = {}
_claims_being_applied: dict[int, tuple[Owner, Claim]] = {}  # by context


def create_native_delegate(owner: Owner) -> int:
    """The address of a TfLiteDelegate that calls the owner for as long as the owner lives."""
    handle = next(_handles)
    _owners[handle] = owner
    struct = capi.Delegate(data=handle, prepare=_apply, flags=capi.ALLOW_DYNAMIC_TENSORS)
    return ctypes.addressof(immortal(struct))


def _callback(signature: Any, failure: int | None) -> Callable[[Callable[..., Any]], int]:
    """Makes a function native. ctypes would swallow its exceptions, so they become errors."""

    def wrap(function: Callable[..., Any]) -> int:
        def guarded(context: int, *arguments: Any) -> Any:
            try:
                return function(context, *arguments) or capi.OK
            except BaseException as error:
                _report(context, error)
                return failure

        return int(ctypes.cast(immortal(signature(guarded)), c_void_p).value or 0)

    return wrap


def _report(context: int, error: BaseException) -> None:
    expected = isinstance(error, ModelError | DeviceError | InterpreterError)
    if not expected:
        log.debug("unexpected error in a callback", exc_info=error)
    capi.report_error(context, f"delegate: {error if expected else repr(error)}")
    if isinstance(error, KeyboardInterrupt):
        _interrupt_later()


def _interrupt_later() -> None:
    # Raised here, it would be lost again. A thread delivers it once the callback has returned.
    _thread.start_new_thread(_thread.interrupt_main, ())


_STATUS_CALLBACK = CFUNCTYPE(c_int, c_void_p, c_void_p)


@_callback(_STATUS_CALLBACK, capi.ERROR)
def _apply(context: int, delegate: int) -> None:
    owner = _owners.get(capi.Delegate.from_address(delegate).data)
    if owner is None:
        raise InterpreterError("the delegate no longer exists")
    subgraph = Subgraph(context)
    subgraph.check_layout()
    claim = owner.claim(subgraph)
    if claim.nodes:
        _claims_being_applied[context] = owner, claim
        try:
            subgraph.replace(list(claim.nodes), claim.waits, _REGISTRATION, delegate)
        finally:
            del _claims_being_applied[context]


@_callback(CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_size_t), INIT_FAILED)
def _init(context: int, params: int, _length: int) -> int:
    (owner, claim), subgraph = _claims_being_applied[context], Subgraph(context)
    subset = read_subset(capi.DelegateParams.from_address(params))
    handle = next(_handles)
    _kernels[handle] = DelegateKernel(subgraph, owner.open_session(subgraph, claim, subset))
    return handle


@_callback(CFUNCTYPE(None, c_void_p, c_void_p), None)
def _free(_context: int, handle: int, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
    # At exit this module's names and the drivers may be gone, and the system frees everything.
    if not exiting() and (kernel := _kernels.pop(handle, None)):
        kernel.session.close()


def _kernel_of(node: int) -> DelegateKernel:
    kernel = _kernels.get(capi.Node.from_address(node).user_data)
    if kernel is None:
        raise InterpreterError("a partition failed to initialise")
    return kernel


@_callback(_STATUS_CALLBACK, capi.ERROR)
def _prepare(_context: int, node: int) -> None:
    _kernel_of(node).prepare()


@_callback(_STATUS_CALLBACK, capi.ERROR)
def _invoke(_context: int, node: int) -> None:
    _kernel_of(node).invoke()


_REGISTRATION = immortal(
    capi.Registration(_init, _free, _prepare, _invoke, custom_name=b"GpuDelegate", version=1)
)
