"""The runtime library's `prepare` and `invoke`, which the interpreter calls for a delegate node.

They check that the node's tensors are as a call was prepared for, and then make that native call.
Whatever they cannot deal with goes on to the host's own functions.
"""

from delegate.codegen.native.abi import (
    HOST_OK,
    FastPathState,
    HostContext,
    HostNode,
    HostTensor,
    TensorLink,
)
from delegate.codegen.native.builder import Function, Order, Record, Word


def source() -> str:
    functions = (fast_path_prepare, 2), (fast_path_invoke, 2), (fast_path_close, 1)
    return "\n".join(Function.define(*each) for each in functions)


def fast_path_close(f: Function, address: Word) -> Word:
    """Closes the fast path, and returns whether a call is still on it."""
    state = Record(FastPathState, address)
    state.is_open.store(0, Order.SEQ_CST)
    return state.inside.load(Order.SEQ_CST)


def fast_path_prepare(f: Function, context: Word, node: Word) -> Word:
    """The node's `prepare`, which has nothing to do while no shape has changed."""
    state, changed = Record(FastPathState, Record(HostNode, node).user_data.load()), f.variable(1)
    state.inside.store(1, Order.SEQ_CST)
    with f.when(state.is_open.load(Order.SEQ_CST)):
        changed.store(0)
        with f.records(TensorLink, state.links, state.link_count) as link:
            wanted, found = link.dims.load(), _tensor(context, link).dims.load()
            count = wanted.cell.load_int32() + 1  # the rank comes first
            changed.store(changed.load() | _differ(f, wanted, found, count))
    return _leave(f, state, changed.load(), state.prepare.load(), context, node)


def fast_path_invoke(f: Function, context: Word, node: Word) -> Word:
    state, declined = Record(FastPathState, Record(HostNode, node).user_data.load()), f.variable(1)
    state.inside.store(1, Order.SEQ_CST)
    with f.when(state.is_open.load(Order.SEQ_CST)):
        declined.store(0)
        with (
            f.records(TensorLink, state.links, state.link_count) as link,
            f.when(link.nbytes.load()),
        ):
            tensor, nbytes = _tensor(context, link), link.nbytes.load()
            data = tensor.data.load()
            usable = data.differs_from(0) & (tensor.bytes.load() >= nbytes)
            declined.store(declined.load() | usable.equals(0))
            with f.when(usable):
                with f.when(slot := link.slot.load()):
                    slot.cell.store(data)
                with f.when(expected := link.expected.load()):
                    declined.store(declined.load() | _differ(f, expected, data, nbytes // 4))
                with f.when(constant := link.constant.load()):
                    f.copy(data, constant, nbytes)
        with f.when(declined.load().equals(0)):
            declined.store(f.call(state.function.load(), state.argument.load()))
    return _leave(f, state, declined.load(), state.invoke.load(), context, node)


def _leave(f: Function, state: Record, declined: Word, python: Word, *arguments: Word) -> Word:
    state.inside.store(0, Order.RELEASE)
    status = f.variable(HOST_OK)
    with f.when(declined):
        status.store(f.call(python, *arguments))
    return status.load()


def _tensor(context: Word, link: Record) -> Record:
    """The link's tensor, found afresh as the interpreter's array moves when it grows."""
    return Record.at(HostTensor, Record(HostContext, context).tensors.load(), link.index.load())


def _differ(f: Function, first: Word, second: Word, count: Word) -> Word:
    """Compares that many int32s, and reads none past the first that differs."""
    found = f.variable(0)
    with f.each(0, count) as position, f.when(found.load().equals(0)):
        one, other = ((each + position * 4).cell.load_int32() for each in (first, second))
        found.store(one.differs_from(other))
    return found.load()
