"""From a graph to an executable for one device."""

from collections.abc import Mapping

from delegate import progress
from delegate.backends.base import KernelDevice
from delegate.compiler.debugging import NO_DEBUGGING, Debugging, dump
from delegate.compiler.lower import fuse, lower_fused
from delegate.executable.weights import WeightStore
from delegate.graph import Graph, Node
from delegate.lowering.executable import Executable
from delegate.lowering.float16.policy import Precision
from delegate.lowering.memory import plan_memory
from delegate.lowering.plan import Plan
from delegate.targets.target import Schedule, Target


def compile_plan(
    plan: Plan, device: KernelDevice, lend: bool = False, debugging: Debugging = NO_DEBUGGING
) -> Executable:
    if debugging.dump_dir:  # first, as the driver may reject it
        dump(plan, device, debugging.dump_dir)
    layout = plan_memory(plan, device.target.limits.buffer_bytes, lend, debugging.buffer_reuse)
    progress.tell("compiling the kernels of %d launches for %s", len(plan.launches), device.info)
    code, functions = device.compile([launch.kernel for launch in plan.launches])
    return Executable.link(plan, layout, code, functions)


class Compiler:
    """Compiles one graph, perhaps several times with different schedules."""

    def __init__(
        self,
        graph: Graph,
        device: KernelDevice,
        target: Target,
        precision: Precision,
        debugging: Debugging = NO_DEBUGGING,
        store: WeightStore | None = None,
    ) -> None:
        self._store = store
        self.device, self.target, self.precision = device, target, precision
        self.graph, self._debugging = fuse(graph, target, precision, debugging.fusion), debugging

    def lower(self, schedules: Mapping[Node, Schedule]) -> Plan:
        switches = self._debugging.fusion, self.device.runs_natively
        return lower_fused(
            self.graph,
            self.target,
            self.precision,
            schedules,
            *switches,
            self._store,
            self.device.anticipate,
        )

    def compile(self, schedules: Mapping[Node, Schedule], lend: bool = False) -> Executable:
        return compile_plan(self.lower(schedules), self.device, lend, self._debugging)
