"""Launches a kernel again for a layer that differs only in its tensors, without building it."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from delegate.codegen.kernel import Kernel
from delegate.graph import Node, Tensor
from delegate.lowering.allocator import Allocator, constant_bytes, padding_after
from delegate.lowering.plan import Allocation, Launch

# Their kernels only load a constant, whatever it holds, unless it is a scalar.
LOADING_OPS = "ADD SUB MUL CONV_2D FULLY_CONNECTED BATCH_MATMUL".split()
SMALL_BYTES = 256


class TemplateKey(NamedTuple):
    """A layer's tensors in a fixed order, and all else that decides its kernel."""

    tensors: list[Tensor]
    key: Hashable


def describe(
    node: Node,
    own: Sequence[Tensor],
    allocator: Allocator,
) -> TemplateKey:
    """The key under which a layer's kernel is remembered.

    `own` has the further tensors that the kernel uses, which it only loads or stores.
    """
    numbers: dict[Tensor | None, int] = {None: -1}
    inspected: set[Tensor] = set()

    def wiring(*tensors: Tensor | None) -> tuple[int, ...]:
        return tuple(numbers.setdefault(each, len(numbers) - 1) for each in tensors)

    parts: list[Hashable] = [wiring(*own)]
    for x in (each for member in node.members for each in (member, *member.inner)):
        wires = wiring(*x.inputs), wiring(*x.outputs), wiring(*x.intermediates)
        parts.append((x.op, repr(x.params), x.activation, x.fused_padding, x.in_place, wires))
        if not x.inner and x.op not in LOADING_OPS:
            inspected.update(x.present_inputs)
    if within := node.destination:
        parts.append((wiring(within.tensor), within.offset, within.run, within.stride))
    tensors, sharers = list(filter(None, numbers)), dict[Allocation, int]()
    for tensor in tensors:
        content: Hashable = None
        if tensor.data is None:
            allocation = allocator.of(tensor)
            content = allocation.storage, sharers.setdefault(allocation, len(sharers))
        elif tensor.data.dtype == object:
            content = tuple(tensor.data.flat)
        elif tensor.size == 1 or tensor in inspected:
            content = tensor.data.tobytes() if tensor.data.nbytes <= SMALL_BYTES else tensor
        parts.append((tensor.dtype, tensor.shape, content, _scales(tensor)))
    return TemplateKey(tensors, tuple(parts))


def _scales(tensor: Tensor) -> Hashable:
    """The part of a tensor's quantization that shapes a kernel's code.

    Scales for each channel or block reach a kernel as constants.
    """
    if not (own := tensor.quantization):
        return None
    return own.per_channel or own.scales, own.zero_points[0], own.blocks and own.blocks.size


class Template(NamedTuple):
    """A remembered kernel, and how to bind another layer's tensors to it.

    Tensors are named by their number in the layer's TemplateKey.
    """

    kernel: Kernel
    bound: list[tuple[int, int] | None]  # each binding's tensor and slack, or else the pool
    pooled: list[int]

    @classmethod
    def of(
        cls, launch: Launch, pooled: Sequence[Tensor], layer: TemplateKey, allocator: Allocator
    ) -> "Template | None":
        """Makes a template of a launch, or None if it uses anything that the layer lacks."""
        numbers = {each: at for at, each in enumerate(layer.tensors)}
        owners = {allocator.of(x): at for x, at in numbers.items() if x.data is None}
        bound = [(owners[x], x.slack) if x in owners else None for x in launch.allocations]
        if bound.count(None) != bool(pooled) or not numbers.keys() >= set(pooled):
            return None
        return cls(launch.kernel, bound, [numbers[each] for each in pooled])

    def launch(
        self, layer: TemplateKey, allocator: Allocator, arguments: tuple[int, ...]
    ) -> Launch:
        allocations = []
        for binding in self.bound:
            if binding:
                allocations.append(allocation := allocator.of(layer.tensors[binding[0]]))
                allocation.slack = max(allocation.slack, binding[1])
            else:
                arrays = (layer.tensors[at].data for at in self.pooled)
                contents = [constant_bytes(each) for each in arrays if each is not None]
                parts = [part for each in contents for part in (each, padding_after(each))]
                allocations.append(allocator.constant(parts))
        return Launch(self.kernel, tuple(allocations), arguments)
