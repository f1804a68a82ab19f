"""`compile(graph, target)`: from a graph to an executable, for any target and with no device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from delegate.codegen.kernel import Kernel
from delegate.compiler.debugging import NO_DEBUGGING, Debugging, dump
from delegate.compiler.emit import Emitter, emitter_for
from delegate.compiler.lower import fuse, lower_fused
from delegate.compiler.passes.store_in_place import updated_inputs
from delegate.compiler.registers import with_registers
from delegate.executable import WHOLE_CALL, Block, Executable, Place, Repeat, Step, TensorInfo
from delegate.executable.weights import WeightStore
from delegate.graph import Graph, Quantization, Tensor, fingerprint
from delegate.lowering.float16.policy import FULL_PRECISION, Precision
from delegate.lowering.memory import plan_memory
from delegate.lowering.pieces import count_pieces, piece_bytes
from delegate.lowering.plan import Allocation, Launch, Plan
from delegate.lowering.storage import stored_bytes
from delegate.symbolic import Constraints, SymInt, greater
from delegate.symbolic.polynomials import variable
from delegate.targets.target import Processor, Schedule, Target

NOT_QUANTIZED = Quantization((), ())


@dataclass(frozen=True)
class CompileOptions:
    """The choices that are left once the target is known."""

    precision: Precision = FULL_PRECISION
    zero_copy: bool = False  # gives each input and output a buffer, which can be the caller's own
    schedules: Mapping[str, Schedule] = field(default_factory=dict)  # by a layer's fingerprint
    weight_store: WeightStore | None = None  # takes the large constants, for executables to share
    emitter: Emitter | None = None  # in place of a new one for the target's platform
    debugging: Debugging = NO_DEBUGGING


DEFAULTS = CompileOptions()


def compile(graph: Graph, target: Target, options: CompileOptions = DEFAULTS) -> Executable:
    """Compiles a specialised graph. Nothing about this machine affects the result."""
    emitter = options.emitter or emitter_for(target.platform, target.limits)
    plan = lower(graph, target, options, emitter.anticipate)
    return link(plan, target, replace(options, emitter=emitter))


def lower(
    graph: Graph,
    target: Target,
    options: CompileOptions = DEFAULTS,
    on_kernel: Callable[[Kernel], None] = lambda kernel: None,
) -> Plan:
    """The first half of compiling: fuses the nodes, and builds their kernels."""
    precision = options.precision if target.limits.float16 else options.precision.in_float32
    fusion, tuned = options.debugging.fusion, options.schedules
    constraints = graph.constraints.copy() if graph.constraints else None
    # A GPU binds the input's own memory, which must not change. A processor binds the output's.
    if isinstance(target.platform, Processor) or not options.zero_copy:
        graph = replace(graph, overwritable=updated_inputs(graph))
    with (constraints or Constraints()).in_force():
        fused = replace(fuse(graph, target, precision, fusion), constraints=constraints)
        names = {node: fingerprint.of_layer(node) for node in fused.nodes} if tuned else {}
        schedules = {node: tuned[name] for node, name in names.items() if name in tuned}
        store = options.weight_store
        plan = lower_fused(fused, target, precision, schedules, fusion, store, on_kernel)
        plan.input_tensors = [_described(each, target) for each in graph.inputs]
        plan.output_tensors = [_described(each, target) for each in graph.outputs]
    plan.float16 = precision.float16
    return plan


def link(plan: Plan, target: Target, options: CompileOptions = DEFAULTS) -> Executable:
    """The second half of compiling: gives every allocation a place, and every kernel its code."""
    emitter = options.emitter or emitter_for(target.platform, target.limits)
    debugging, kernels = options.debugging, [launch.kernel for launch in plan.launches]
    if debugging.dump_dir:  # first, as a compiler may reject it
        dump(plan, *emitter.sources(kernels), emitter.suffix, debugging.dump_dir)
    limit = target.limits.buffer_bytes
    memory = plan_memory(plan, limit, options.zero_copy, debugging.buffer_reuse)
    library = emitter.runtime_library(is_resizable=plan.constraints is not None)
    code, places = emitter.emit(kernels), memory.places

    def unpadded(allocations: list[Allocation]) -> list[Place]:
        return [places[each]._replace(nbytes=each.nbytes) for each in allocations]

    steps = [
        _step(launch, function, [places[each] for each in launch.allocations])
        for launch, function in zip(plan.launches, code.functions, strict=True)
    ]
    executable = Executable(
        platform=str(target.platform or ""),
        code=code.blobs,
        symbols=code.symbols,
        runtime_library=library,
        steps=steps,
        blocks=[*plan.blocks, Block(len(steps), len(plan.blocks) + 1)],
        buffer_sizes=memory.buffer_sizes,
        zero_copy_buffers=memory.zero_copy_buffers,
        constants=[(at, each.constant) for each, at in places.items() if each.constant],
        digests={at.buffer: each.digest for each, at in places.items() if each.digest},
        inputs=unpadded(plan.inputs),
        outputs=unpadded(plan.outputs),
        input_tensors=plan.input_tensors,
        output_tensors=plan.output_tensors,
        errors={word: message for message, word in plan.errors.items()},
        range_flags=plan.range_flags,
        float16=plan.float16,
        is_resizable=plan.constraints is not None,
        layers=plan.layers,
    )
    if not plan.constraints:
        return executable
    return with_registers(_with_conditions(executable, plan, limit), memory.needs)


def _step(launch: Launch, function: int, places: list[Place]) -> Step:
    kernel, arguments = launch.kernel, launch.arguments
    threads = kernel.threads * launch.needed
    if kernel.sizes is not None:
        arguments += (*(SymInt.of(variable(each)) for each in kernel.sizes), threads)
    effort = kernel.effort * launch.needed
    return Step(function, threads, kernel.group_size, effort, places, arguments)


def _with_conditions(executable: Executable, plan: Plan, buffer_limit: int) -> Executable:
    """Adds a resizable plan's guards, assignments and repeats, with their sizes still symbolic."""
    assert plan.constraints
    # A stage with no block belongs to a way of specialising a loop that was tried and dropped.
    blocks, launches = {None: WHOLE_CALL, **plan.stages}, plan.launches
    guards = [(blocks[at], SymInt.of(x)) for at, x in plan.constraints.guards if at in blocks]
    guards += [(WHOLE_CALL, buffer_limit - size) for size in executable.buffer_sizes]
    repeats = []
    for first, launch in enumerate(launches):
        if launch.repeat:
            steps = range(first, first + launch.repeat[0])
            needed = reduce(greater, dict.fromkeys(launches[at].needed for at in steps))
            counting = [at for at in steps if launches[at].counts]
            repeats.append(Repeat(first, steps.stop, launch.repeat[1] * needed, counting))
    return replace(executable, guards=guards, assignments=plan.assignments, repeats=repeats)


def _described(tensor: Tensor, target: Target) -> TensorInfo:
    quantization, name, first = tensor.quantization or NOT_QUANTIZED, "", b""
    if tensor.is_variable and (resource := tensor.resource):
        name, first = resource.name, resource.first_value
    elif tensor.is_variable:  # the interpreter resets an int8 one to its zero point, others to 0
        zero = quantization.zero_points[:1] if tensor.dtype == "int8" else ()
        name, first = f"tensor {tensor.index}", np.array(zero or 0, tensor.dtype).tobytes()
    return TensorInfo(
        tensor.index,
        tensor.dtype,
        tensor.shape,
        quantization.scales,
        quantization.zero_points,
        quantization.axis,
        pieces=count_pieces(stored_bytes(tensor), piece_bytes(target.limits)),
        variable=name,
        first_value=first,
    )
