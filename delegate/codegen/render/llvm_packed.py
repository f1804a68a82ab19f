"""Spells the operations on small integers packed in a lane, as x86's and Arm's own instructions."""

from collections.abc import Sequence

from delegate.codegen.operations import WIDENED, Operation
from delegate.codegen.render.llvm_basics import BasicInstructions, constant, constants, vector_of
from delegate.codegen.render.llvm_blocks import Operand
from delegate.codegen.values import Apply, LookUp
from delegate.errors import RenderError

DOT2_INTRINSICS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
BYTE_PAIR_INTRINSICS = {
    4: "ssse3.pmadd.ub.sw.128",
    8: "avx2.pmadd.ub.sw",
    16: "avx512.pmaddubs.w.512",
}
SPLIT_DOT4 = {
    Operation.SPLIT_DOT4_S7: "s",
    Operation.SPLIT_DOT4_S8: "s",
    Operation.SPLIT_DOT4_U8: "u",
}


class PackedInstructions(BasicInstructions):
    def packed_integers(self, value: Apply, args: Sequence[Operand]) -> Operand:
        operation, lanes, own = value.operation, value.lanes, vector_of("i32", value.lanes)
        pairs = vector_of("i16", 2 * lanes)
        if operation in WIDENED:
            # An even byte moves to the top of its 16 bits first. Shifting down then extends it.
            odd, signed = WIDENED[operation]
            result, eight = self.cast("bitcast", args[0], pairs), constant("i16", 2 * lanes, 8)
            result = result if odd else self.binary("shl", result, eight)
            result = self.binary("ashr" if signed else "lshr", result, eight)
            result = self.binary("sub", result, constant("i16", 2 * lanes, value.constant))
            return self.cast("bitcast", result, own)
        if operation is Operation.DOT2_S16 and lanes in DOT2_INTRINSICS:
            halves = [self.cast("bitcast", arg, pairs) for arg in args]
            return self.call(f"x86.{DOT2_INTRINSICS[lanes]}", own, halves)
        if operation is Operation.DOT2_U8_S8 and lanes in BYTE_PAIR_INTRINSICS:
            factors = [self.cast("bitcast", x, vector_of("i8", 4 * lanes)) for x in args[1:]]
            products = self.call(f"x86.{BYTE_PAIR_INTRINSICS[lanes]}", pairs, factors)
            total = self.binary("add", self.cast("bitcast", args[0], pairs), products)
            return self.cast("bitcast", total, own)
        if operation in (Operation.DOT4_S8_S8, Operation.DOT4_U8_U8) and lanes == 4:
            factors = [self.cast("bitcast", x, vector_of("i8", 4 * lanes)) for x in args[:0:-1]]
            # Only its last operand can be one lane of a register, as a spread input is.
            name = "sdot" if operation is Operation.DOT4_S8_S8 else "udot"
            return self.call(f"aarch64.neon.{name}.v4i32.v16i8", own, [args[0], *factors])
        if operation is Operation.DOT4_U8_S8 and lanes in (4, 8, 16):
            return self.call(f"x86.avx512.vpdpbusd.{32 * lanes}", own, args)
        if operation is Operation.MATRIX_S8 and lanes == 4:
            factors = [self.cast("bitcast", x, vector_of("i8", 16)) for x in args[1:]]
            return self.call("aarch64.neon.smmla.v4i32.v16i8", own, [args[0], *factors])
        if operation in SPLIT_DOT4 and lanes == 4:
            return self._split_dot(operation, *args)
        if operation is Operation.SATURATE_TO_INT8 and lanes in (4, 8, 16):
            return self._saturated(args[0], lanes, value.constant)
        raise RenderError("LLVM", f"{operation.name} on {lanes} lanes")

    def _saturated(self, x: Operand, lanes: int, offset: int) -> Operand:
        """Narrows in two steps, by Arm's instruction that halves a register's lanes."""
        less = [x, constant("i32", lanes, offset)]
        x, count = self.call(f"ssub.sat.v{lanes}i32", x.type, less), max(lanes, 8)
        x = x if lanes == count else self.shuffle(x, x, "i32", [*range(lanes)] * 2)
        for wide, narrow, run in (("i32", "i16", 4), ("i16", "i8", 8)):
            name, own = f"aarch64.neon.sqxtn.v{run}{narrow}", vector_of(narrow, run)
            parts = [
                self.call(name, own, [self.part(x, wide, at, run)]) for at in range(0, count, run)
            ]
            while len(parts) > 1:
                run, pairs = 2 * run, zip(parts[::2], parts[1::2], strict=True)
                parts = [self.shuffle(a, b, narrow, range(run)) for a, b in pairs]
            (x,) = parts
        return x if lanes == count else self.part(x, "i8", 0, lanes)

    def _split_dot(
        self, operation: Operation, total: Operand, source: Operand, weights: Operand
    ) -> Operand:
        """A dot product in two steps: eight 16-bit products, then 32-bit sums of neighbours."""
        sign, pairs, eight = SPLIT_DOT4[operation], vector_of("i16", 8), vector_of("i8", 8)
        inputs = self.cast("bitcast", source, pairs)
        weights = self.cast("bitcast", weights, vector_of("i8", 16))
        products = [
            self.call(
                f"aarch64.neon.{sign}mull.v8i16",
                pairs,
                [
                    self.cast("bitcast", self.shuffle(inputs, inputs, "i16", [half] * 4), eight),
                    self.part(weights, "i8", 8 * half, 8),
                ],
            )
            for half in range(2)
        ]
        if operation is Operation.SPLIT_DOT4_S7:
            products = [self.binary("add", products[0], products[1])]
        for each in products:
            sums = self.call(f"aarch64.neon.{sign}addlp.v4i32.v8i16", total.type, [each])
            total = self.binary("add", total, sums)
        return total


BYTE_SHUFFLES = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}


def look_up(spell: BasicInstructions, value: LookUp, index: Operand) -> Operand:
    table, reach = value.table, value.reach
    width = {128: 64, 64: 16, 16: max(value.lanes, 16)}[reach]  # of the instruction
    own = vector_of("i8", width)
    if value.lanes < width:
        index = spell.shuffle(index, index, "i8", [*range(value.lanes)] * (width // value.lanes))

    def rows(start: int, count: int) -> list[Operand]:
        starts = range(start, start + count * width, width)
        return [constants("i8", table[at : at + width]) for at in starts]

    def plus(name: str, number: int) -> Operand:
        return spell.binary(name, index, constant("i8", width, number))

    result = constant("i8", width, 0)
    if reach == 128:  # AVX-512 VBMI, which ignores an index's top bit
        low, high = (
            spell.call("x86.avx512.vpermi2var.qi.512", own, [first, index, second])
            for first, second in (rows(0, 2), rows(128, 2))
        )
        upper = spell.binary("icmp slt", index, result, vector_of("i1", width))
        result = spell.select(upper, high, low)
    elif reach == 64:  # Arm, which keeps what it had where an index is out of reach
        for start in range(0, 256, 64):
            operands = [result, *rows(start, 4), plus("sub", start)]
            result = spell.call("aarch64.neon.tbx4.v16i8", own, operands)
    else:
        # PSHUFB gives zero for a negative index. So an index finds each row of its half up to
        # its own, and every row holds its difference from the one before.
        for start in range(0, 256, 16):
            row = table[start : start + 16]
            before = table[start - 16 : start] if start % 128 else bytes(16)
            changes = [a ^ b for a, b in zip(row, before, strict=True)] * (width // 16)
            steps = [plus("xor", start & 128), constant("i8", width, start % 128)]
            at = spell.call(f"ssub.sat.v{width}i8", own, steps)
            found = spell.call(f"x86.{BYTE_SHUFFLES[width]}", own, [constants("i8", changes), at])
            result = spell.binary("xor", result, found)
    return result if value.lanes == width else spell.part(result, "i8", 0, value.lanes)
