"""The interpreter of an executable's formulas, which gives what `executable.formulas` does.

The one difference is that a sum or a product saturates at 64 bits.
"""

from collections.abc import Callable

from delegate.codegen.native.abi import WORD_BYTES
from delegate.codegen.native.builder import Cell, Function, Operand, Record, Word
from delegate.codegen.native.resizing.abi import Operation


def register(registers: Word, number: Cell) -> Cell:
    """The register whose number is in a field of 32 bits."""
    return (registers + number.load_int32() * WORD_BYTES).cell


def execute(f: Function, registers: Word, instruction: Record) -> None:
    """Runs one instruction.

    Branches on so irregular a list are mispredicted, so it costs less to compute all four of the
    common operations and to pick one.
    """
    operation = instruction.operation.load_int32()
    a, b = (register(registers, each).load() for each in (instruction.a, instruction.b))
    result, is_odd = register(registers, instruction.result), operation & 1
    total = f.compute(f"call i64 @llvm.sadd.sat.i64(i64 {a}, i64 {b})")
    arithmetic = is_odd.choose(saturating_product(f, a, b), total)
    extreme = is_odd.choose(a.signed_maximum(b), a.signed_minimum(b))
    result.store((operation >= Operation.MINIMUM.value).choose(extreme, arithmetic))
    with f.when(operation >= Operation.DIVIDE.value):
        with f.when(operation.equals(Operation.DIVIDE.value)):
            result.store(0)
            with f.when(b.signed_maximum(0)):
                result.store(_floor_divide(f, a, b))
        with f.when(operation >= Operation.TO_FLOAT.value):
            for each, compute in _ON_FLOATS.items():
                with f.when(operation.equals(each.value)):
                    result.store(compute(f, a, b))


def saturating_product(f: Function, a: Word, b: Operand) -> Word:
    return f.compute(f"call i64 @llvm.smul.fix.sat.i64(i64 {a}, i64 {b}, i32 0)")


def _floor_divide(f: Function, a: Word, b: Word) -> Word:
    """Divides by a positive number. Flipping every bit mirrors the negative numbers."""
    sign = f.compute(f"ashr i64 {a}, 63")
    quotient = f.compute(f"xor i64 {a}, {sign}") // b
    return f.compute(f"xor i64 {quotient}, {sign}")


def _float_of(f: Function, bits: Word) -> Word:
    return f.compute(f"bitcast i32 {f.compute(f'trunc i64 {bits} to i32')} to float")


def _bits_of(f: Function, number: Word) -> Word:
    return f.compute(f"sext i32 {f.compute(f'bitcast float {number} to i32')} to i64")


def _to_float(f: Function, a: Word, _: Word) -> Word:
    wide = f.compute(f"sitofp i64 {a} to double")  # NumPy too rounds twice
    return _bits_of(f, f.compute(f"fptrunc double {wide} to float"))


def _to_integer(f: Function, a: Word, _: Word) -> Word:
    number = _float_of(f, a)
    whole = f.compute(f"call i32 @llvm.fptosi.sat.i32.f32(float {number})")
    is_nan = f.compute(f"fcmp uno float {number}, {number}")
    chosen = f.compute(f"select i1 {is_nan}, i32 {2**31 - 1}, i32 {whole}")
    return f.compute(f"sext i32 {chosen} to i64")


def _on_floats(instruction: str) -> Callable[[Function, Word, Word], Word]:
    def on_bits(f: Function, a: Word, b: Word) -> Word:
        return _bits_of(f, f.compute(instruction.format(a=_float_of(f, a), b=_float_of(f, b))))

    return on_bits


_ON_FLOATS: dict[Operation, Callable[[Function, Word, Word], Word]] = {
    Operation.TO_FLOAT: _to_float,
    Operation.TO_INTEGER: _to_integer,
    Operation.FLOAT_ADD: _on_floats("fadd float {a}, {b}"),
    Operation.FLOAT_MULTIPLY: _on_floats("fmul float {a}, {b}"),
    Operation.FLOAT_DIVIDE: _on_floats("fdiv float {a}, {b}"),
    Operation.FLOAT_SQRT: _on_floats("call float @llvm.sqrt.f32(float {a})"),
    Operation.FLOAT_FLOOR: _on_floats("call float @llvm.floor.f32(float {a})"),
    Operation.FLOAT_ROUND: _on_floats("call float @llvm.rint.f32(float {a})"),
}
