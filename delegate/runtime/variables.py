"""The values of one interpreter's resource variables, which all its partitions share."""

import numpy as np

from delegate.errors import require
from delegate.graph import Array
from delegate.partition.resources import Accesses, Resources, VariableName


class Variables:
    """The variables' values, each in an array that never moves."""

    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self._values: dict[VariableName, Array] = {}
        self._assigned: set[VariableName] = set()
        self._called: set[int] = set()

    def value(self, name: VariableName) -> Array:
        if name not in self._values:
            flat = self.resources.flat[name]
            self._values[name] = np.zeros(flat.shape, flat.dtype)
        return self._values[name]

    def before(self, accesses: Accesses) -> None:
        """Sets the first values that a partition is due to set, and checks those that it reads."""
        for subgraph in accesses.calls:
            if subgraph not in self._called:
                for name, initial in self.resources.initial[subgraph].items():
                    self.value(name)[...] = initial
                    self._assigned.add(name)
                self._called.add(subgraph)
        for name in accesses.read.values():
            unset = f"the variable {name.shared_name!r} is read before anything is assigned to it"
            require(name in self._assigned, unset)

    def after(self, accesses: Accesses) -> None:
        self._assigned.update(accesses.written.values())

    def are_settled(self, accesses: Accesses) -> bool:
        """Whether `before` and `after` have nothing more to do for that partition."""
        names = (*accesses.read.values(), *accesses.written.values())
        return self._called.issuperset(accesses.calls) and self._assigned.issuperset(names)
