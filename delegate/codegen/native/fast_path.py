"""The runtime library's `prepare` and `invoke`, which the interpreter calls for a delegate node.

They follow a *route* to a native call. A fixed one checks that the node's tensors are as the call
was prepared for. Whatever a route cannot deal with goes on to the host's own functions.
"""

from delegate.codegen.native.abi import (
    HOST_OK,
    FastPathState,
    FixedRoute,
    HostContext,
    HostNode,
    HostTensor,
    TensorLink,
)
from delegate.codegen.native.builder import Cell, Function, Order, Record, Word

DECLINED = 1


def fast_path_close(f: Function, address: Word) -> Word:
    """Closes the fast path, and returns whether a call is still on it."""
    state = Record(FastPathState, address)
    state.is_open.store(0, Order.SEQ_CST)
    return state.inside.load(Order.SEQ_CST)


def fast_path_prepare(f: Function, context: Word, node: Word) -> Word:
    state = Record(FastPathState, Record(HostNode, node).user_data.load())
    return _attempt(f, state, state.try_prepare, state.prepare, context, node)


def fast_path_invoke(f: Function, context: Word, node: Word) -> Word:
    state = Record(FastPathState, Record(HostNode, node).user_data.load())
    return _attempt(f, state, state.try_invoke, state.invoke, context, node)


def prepare_fixed(f: Function, address: Word, context: Word) -> None:
    """Has nothing to do while no shape has changed, and otherwise declines."""
    route = Record(FixedRoute, address)
    with f.records(TensorLink, route.links, route.link_count) as link:
        wanted, found = link.dims.load(), tensor_of(context, link).dims.load()
        count = wanted.cell.load_int32() + 1  # the rank comes first
        f.return_if(_differ(f, wanted, found, count), DECLINED)


def invoke_fixed(f: Function, address: Word, context: Word) -> None:
    route = Record(FixedRoute, address)
    with f.records(TensorLink, route.links, route.link_count) as link, f.when(link.nbytes.load()):
        nbytes = link.nbytes.load()
        data = data_of(f, tensor_of(context, link), nbytes)
        with f.when(slot := link.slot.load()):
            slot.cell.store(data)
        with f.when(expected := link.expected.load()):
            f.return_if(_differ(f, expected, data, nbytes // 4), DECLINED)
    f.return_if(f.call(route.function.load(), route.argument.load()), DECLINED)
    # These come last, as the memory of one may also be an input's.
    with f.records(TensorLink, route.links, route.link_count) as link, f.when(link.constant.load()):
        f.copy(tensor_of(context, link).data.load(), link.constant.load(), link.nbytes.load())


FUNCTIONS = (fast_path_close, fast_path_prepare, fast_path_invoke, prepare_fixed, invoke_fixed)


def tensor_of(context: Word, link: Record) -> Record:
    """The link's tensor, found afresh as the interpreter's array moves when it grows."""
    return Record.at(HostTensor, Record(HostContext, context).tensors.load(), link.index.load())


def data_of(f: Function, tensor: Record, nbytes: Word) -> Word:
    """The address of a tensor's data. The function declines unless there is that much."""
    data = tensor.data.load()
    f.return_if(data.equals(0) | (tensor.bytes.load() >= nbytes).equals(0), DECLINED)
    return data


def _attempt(
    f: Function, state: Record, ours: Cell, hosts: Cell, context: Word, node: Word
) -> Word:
    """Calls our function if the path is open, and then the host's unless ours has answered."""
    declined = f.variable(DECLINED)
    state.inside.store(1, Order.SEQ_CST)
    with f.when(state.is_open.load(Order.SEQ_CST)):
        declined.store(f.call(ours.load(), state.route.load(), context))
    fallback = hosts.load()  # once we have left, the state may be freed
    state.inside.store(0, Order.RELEASE)
    f.return_if(declined.load().equals(0), HOST_OK)
    return f.call(fallback, context, node)


def _differ(f: Function, first: Word, second: Word, count: Word) -> Word:
    """Compares that many int32s, and reads none past the first that differs."""
    found = f.variable(0)
    with f.each(0, count) as position, f.when(found.load().equals(0)):
        one, other = ((each + position * 4).cell.load_int32() for each in (first, second))
        found.store(one.differs_from(other))
    return found.load()
