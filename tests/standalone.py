"""Runs an executable from its bytes alone, with no model and no interpreter."""

import numpy as np

from delegate.executable.format import parse
from delegate.runtime.executors.jumps import Jumps


class Standalone:
    """The model's inputs and outputs are given and returned in the order of their indices."""

    def __init__(self, content, device):
        self._executable = executable = parse(content)
        self._jumps = Jumps(executable, device.load(executable, 2))
        self._variables = {
            x.variable: np.resize(np.frombuffer(x.first_value, x.dtype), x.shape)
            for x in executable.input_tensors
            if x.variable
        }

    def run(self, inputs):
        executable = self._executable
        indices = sorted(x.tensor_index for x in executable.input_tensors if not x.variable)
        given = dict(zip(indices, inputs, strict=True)) | self._variables
        sources = [given[x.variable or x.tensor_index] for x in executable.input_tensors]
        sinks = [np.empty(x.shape, x.dtype) for x in executable.output_tensors]
        status = np.zeros(executable.inputs[-1].nbytes // 4, np.int32)
        self._jumps.run([*sources, status.copy()], [*sinks, status])
        for word, text in executable.errors.items():
            if status[word]:
                raise RuntimeError(text)
        made = list(zip(executable.output_tensors, sinks, strict=True))
        self._variables |= {x.variable: value for x, value in made if x.variable}
        made.sort(key=lambda pair: pair[0].tensor_index)
        return [value for x, value in made if not x.variable]
