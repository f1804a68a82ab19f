"""Writes LLVM IR for structured code, in a form that needs none of LLVM's optimisation passes.

Those passes would take longer than all the rest of compiling. So variables become phi nodes here,
each expression is computed once, and it moves to the outermost block that has its operands.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Operand(NamedTuple):
    type: str
    text: str
    depth: int = 0  # of the scope that computes it

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


@dataclass
class _Scope:
    label: str  # of the basic block that its lines end in
    lines: list[str] = field(default_factory=list)
    known: dict[Any, Operand] = field(default_factory=dict)


class FunctionBody:
    def __init__(self) -> None:
        self.variables: dict[str, Operand] = {}  # each one's present value
        self._scopes = [_Scope("entry", ["entry:"])]
        self._names = 0

    @property
    def text(self) -> str:
        return "\n".join([*self._scopes[0].lines, "ret void"])

    def recall(self, key: Any) -> Operand | None:
        for scope in reversed(self._scopes):
            if key in scope.known:
                return scope.known[key]
        return None

    def remember(self, key: Any, operand: Operand) -> Operand:
        self._scopes[operand.depth].known[key] = operand
        return operand

    def forget(self, key_type: type) -> None:
        for scope in self._scopes:
            scope.known = {
                key: x for key, x in scope.known.items() if not isinstance(key, key_type)
            }

    def pure(self, type_: str, expression: str, *operands: Operand) -> Operand:
        """Computes an expression that is safe to compute early."""
        return self._compute(type_, expression, max((x.depth for x in operands), default=0))

    def here(self, type_: str, expression: str) -> Operand:
        return self._compute(type_, expression, len(self._scopes) - 1)

    def afresh(self, type_: str, expression: str) -> Operand:
        """Computes an expression whose value may have changed since it was last computed."""
        result = Operand(type_, "%" + self._name("t"), len(self._scopes) - 1)
        self.emit(f"{result.text} = {expression}")
        return result

    def emit(self, line: str) -> None:
        self._scopes[-1].lines.append(line)

    @contextmanager
    def loop(self, end: str, step: int, assigned: Sequence[str]) -> Iterator[Operand]:
        """Runs at least once. Yields the counter."""
        head, depth = self._name("loop"), len(self._scopes)
        before = {name: self.variables[name] for name in assigned if name in self.variables}
        phis = {name: Operand(x.type, "%" + self._name("p"), depth) for name, x in before.items()}
        self.variables.update(phis)
        self._scopes.append(_Scope(head))
        yield Operand("i64", f"%{head}.counter", depth)
        inner, outer = self._scopes.pop(), self._scopes[-1]
        lines = [f"br label %{head}", f"{head}:"]
        lines.append(
            f"%{head}.counter = phi i64 [0, %{outer.label}], [%{head}.next, %{inner.label}]"
        )
        for name, phi in phis.items():
            first, last = before[name].text, self.variables[name]
            sources = f"[{first}, %{outer.label}], [{last.text}, %{inner.label}]"
            lines.append(f"{phi.text} = phi {phi.type} {sources}")
            self.variables[name] = last._replace(depth=depth - 1)
        outer.lines += [
            *lines,
            *inner.lines,
            f"%{head}.next = add nuw nsw i64 %{head}.counter, {step}",
            f"%{head}.more = icmp ne i64 %{head}.next, {end}",
            f"br i1 %{head}.more, label %{head}, label %{head}.end",
            f"{head}.end:",
        ]
        outer.label = f"{head}.end"

    @contextmanager
    def when(self, condition: Operand, assigned: Sequence[str]) -> Iterator[None]:
        head = self._name("when")
        before = {name: self.variables[name] for name in assigned if name in self.variables}
        self._scopes.append(_Scope(head))
        yield
        inner, outer = self._scopes.pop(), self._scopes[-1]
        outer.lines += [f"br {condition}, label %{head}, label %{head}.end", f"{head}:"]
        outer.lines += [*inner.lines, f"br label %{head}.end", f"{head}.end:"]
        for name, skipped in before.items():
            phi = Operand(skipped.type, "%" + self._name("p"), len(self._scopes) - 1)
            sources = (
                f"[{skipped.text}, %{outer.label}], [{self.variables[name].text}, %{inner.label}]"
            )
            outer.lines.append(f"{phi.text} = phi {phi.type} {sources}")
            self.variables[name] = phi
        outer.label = f"{head}.end"

    def _compute(self, type_: str, expression: str, depth: int) -> Operand:
        if known := self.recall(expression):
            return known
        result = Operand(type_, "%" + self._name("t"), depth)
        self._scopes[depth].lines.append(f"{result.text} = {expression}")
        return self.remember(expression, result)

    def _name(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"
