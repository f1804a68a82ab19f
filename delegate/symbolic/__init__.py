"""Sizes that are known only at run time, as integers that the compiler can still reason about.

Shape rules and kernels are written for plain integers, and get a `SymInt` where an extent is free.
Its arithmetic is exact. What the code asks of it decides how general the result is:

- `typical` gives a number for a choice that only affects speed.
- `surely_less` and `==` say what holds for every shape. Code for "no" must be right either way.
- `assume_at_least` and `fitting` let a node count on a size being large enough. The node is then
  lowered once more without that, and each call runs whichever version suits it.
- `<`, `same` and any use as a Python `int` answer for the shapes at hand, and leave a *guard*. A
  shape that breaks a guard needs another compile, so these are for what a model requires.

Every function here also takes plain integers.
"""

from delegate.symbolic.constraints import Constraints
from delegate.symbolic.integers import (
    SymInt,
    assume_at_least,
    exact_quotient,
    fitting,
    gcd,
    greater,
    is_fixed,
    least,
    lesser,
    nonempty,
    same,
    same_shape,
    surely_less,
    typical,
)

__all__ = [
    "Constraints",
    "SymInt",
    "assume_at_least",
    "exact_quotient",
    "fitting",
    "gcd",
    "greater",
    "is_fixed",
    "least",
    "lesser",
    "nonempty",
    "same",
    "same_shape",
    "surely_less",
    "typical",
]
