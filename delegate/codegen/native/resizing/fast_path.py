"""The fast path's route to a resizable call, which resizes the interpreter's tensors itself."""

from collections.abc import Iterator
from contextlib import contextmanager

from delegate.codegen.native.abi import HOST_CUSTOM, HOST_DYNAMIC, HOST_OK, HostContext
from delegate.codegen.native.builder import Function, Record, Word
from delegate.codegen.native.fast_path import DECLINED, data_of, tensor_of
from delegate.codegen.native.resizing.abi import Port, PortLink, Resizer, ResizingRoute
from delegate.codegen.native.resizing.calls import (
    element_count,
    run_resizable,
    shape_differs,
    size_call,
    wanted_extent,
)
from delegate.graph.limits import MAX_EXTENT

LOW_HALF = 0xFFFFFFFF  # where a word holds one of C's ints


def prepare_resizing(f: Function, address: Word, context: Word) -> None:
    """Sizes the call and resizes the outputs, unless shapes arrive as data."""
    route = Record(ResizingRoute, address)
    f.return_if(Record(Resizer, route.resizer.load()).element_count.load(), 0)
    route.context.store(context)
    with f.records(PortLink, route.inputs, route.input_count) as link:
        _port(link).dims.store(tensor_of(context, link).dims.load())
    f.return_if(f.call(size_call, route.resizer.load()), DECLINED)
    with _outputs(f, route, late=False) as link:
        f.return_if(f.call(resize_output, address, link.address), DECLINED)


def invoke_resizing(f: Function, address: Word, context: Word) -> Word:
    """Sizes the call too, as the last `prepare` may have been the host's."""
    route = Record(ResizingRoute, address)
    route.context.store(context)
    with f.records(PortLink, route.inputs, route.input_count) as link:
        _port(link).dims.store(tensor_of(context, link).dims.load())
        f.return_if(f.call(link_data, address, link.address), DECLINED)
    f.return_if(f.call(size_call, route.resizer.load()), DECLINED)
    _link_outputs(f, route, late=False)
    return f.call(run_resizable, route.resizer.load())


def link_late_outputs(f: Function, address: Word) -> None:
    _link_outputs(f, Record(ResizingRoute, address), late=True)


def resize_output(f: Function, address: Word, link_address: Word) -> Word:
    """Gives a tensor its port's shape. A dynamic one gets its memory by the same means."""
    route, link = Record(ResizingRoute, address), Record(PortLink, link_address)
    context, port = route.context.load(), _port(link)
    registers = Record(Resizer, route.resizer.load()).registers.load()
    tensor, rank = tensor_of(context, link), port.rank.load()
    allocation = tensor.allocation_type.load_int32()
    is_unallocated = allocation.equals(HOST_DYNAMIC) & tensor.data.load().equals(0)
    differs = f.call(shape_differs, registers, port.address, tensor.dims.load())
    f.return_if((differs | is_unallocated).equals(0), 0)
    # Only the host can find memory for a tensor that it keeps, and a variable is an input as well.
    f.return_if(allocation.equals(HOST_CUSTOM) | link.is_variable.load(), DECLINED)
    with f.each(0, rank) as axis:
        f.return_if(wanted_extent(registers, port, axis) >= MAX_EXTENT + 1, DECLINED)
    dims = f.call(route.malloc.load(), (rank + 1) * 4)
    f.return_if(dims.equals(0), DECLINED)
    dims.cell.store_int32(rank)
    with f.each(0, rank) as axis:
        (dims + (axis + 1) * 4).cell.store_int32(wanted_extent(registers, port, axis))
    resize = Record(HostContext, context).resize_tensor.load()
    return (f.call(resize, context, tensor.address, dims) & LOW_HALF).differs_from(HOST_OK)


def link_data(f: Function, address: Word, link_address: Word) -> None:
    """Gives a port the address of its tensor's data."""
    route, link = Record(ResizingRoute, address), Record(PortLink, link_address)
    tensor, port = tensor_of(route.context.load(), link), _port(link)
    slot = port.slot.load().cell
    slot.store(route.spare.load())
    with f.when(nbytes := element_count(f, tensor.dims.load()) * port.itemsize.load()):
        slot.store(data_of(f, tensor, nbytes))


FUNCTIONS = (prepare_resizing, invoke_resizing, link_late_outputs, resize_output, link_data)


def _link_outputs(f: Function, route: Record, late: bool) -> None:
    with _outputs(f, route, late) as link:
        for function in (resize_output, link_data):
            f.return_if(f.call(function, route.address, link.address), DECLINED)


@contextmanager
def _outputs(f: Function, route: Record, late: bool) -> Iterator[Record]:
    with (
        f.records(PortLink, route.outputs, route.output_count) as link,
        f.when(_port(link).is_late.load().equals(int(late))),
    ):
        yield link


def _port(link: Record) -> Record:
    return Record(Port, link.port.load())
