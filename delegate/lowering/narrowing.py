"""Keeps small integers in their own width, where a device's vectors then hold more of them."""

from dataclasses import dataclass

from delegate.codegen.scalars import INT8, INT16, INT32, ScalarType
from delegate.codegen.values import Value, convert
from delegate.graph import Tensor
from delegate.lowering.storage import STORAGE
from delegate.targets.target import Target

NARROW_TYPES = {"int8": INT8, "uint8": INT8, "bool": INT8, "int16": INT16}


@dataclass(frozen=True)
class Narrowing:
    """Converts between a tensor's stored elements and narrow values that are in the same order."""

    type: ScalarType
    lanes: int  # of a full vector
    offset: int = 0  # the kernel language's integers are signed

    @classmethod
    def of(cls, target: Target, tensor: Tensor) -> "Narrowing":
        if not target.limits.narrow_lanes or tensor.dtype not in NARROW_TYPES:
            return cls(STORAGE[tensor.dtype].arithmetic, target.schedule.lanes)
        type_ = NARROW_TYPES[tensor.dtype]
        lanes = target.schedule.lanes * INT32.bits // type_.bits
        return cls(type_, lanes, 128 if tensor.dtype == "uint8" else 0)

    def narrow(self, stored: Value) -> Value:
        return convert(stored - self.offset if self.offset else stored, self.type)

    def widen(self, value: Value) -> Value:
        value = convert(value, INT32) if self.type in (INT8, INT16) else value
        return value + self.offset if self.offset else value
