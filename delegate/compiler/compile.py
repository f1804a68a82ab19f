"""From a graph to an executable for one device."""

from collections.abc import Mapping

from delegate.backends.base import KernelDevice
from delegate.codegen.target import Schedule, Target
from delegate.compiler.lower import fuse, lower_fused
from delegate.graph import Graph, Node
from delegate.lowering.executable import Executable
from delegate.lowering.float16.policy import Precision
from delegate.lowering.memory import plan_memory
from delegate.lowering.plan import Plan


def compile_plan(plan: Plan, device: KernelDevice, lend: bool = False) -> Executable:
    layout = plan_memory(plan, device.target.limits.buffer_bytes, lend)
    code, functions = device.compile([launch.kernel for launch in plan.launches])
    return Executable.link(plan, layout, code, functions)


class Compiler:
    """Compiles one graph, perhaps several times with different schedules."""

    def __init__(
        self, graph: Graph, device: KernelDevice, target: Target, precision: Precision
    ) -> None:
        self.device, self.target, self.precision = device, target, precision
        self.graph = fuse(graph, target, precision)

    def lower(self, schedules: Mapping[Node, Schedule]) -> Plan:
        return lower_fused(self.graph, self.target, self.precision, schedules)

    def compile(self, schedules: Mapping[Node, Schedule], lend: bool = False) -> Executable:
        return compile_plan(self.lower(schedules), self.device, lend)
