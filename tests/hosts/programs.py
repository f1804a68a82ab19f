"""Programs that know nothing of the delegate. Each prints its answers as a line of JSON."""

import json
import sys

import numpy as np


def compiled_model(path):
    from ai_edge_litert.compiled_model import CompiledModel

    model = CompiledModel.from_file(path)
    (source,), (sink,) = model.create_input_buffers(0), model.create_output_buffers(0)
    sizes = [int(np.prod(each.get_tensor_details()["shape"])) for each in (source, sink)]
    source.write(np.sin(np.arange(sizes[0], dtype=np.float32)))
    model.run_by_index(0, [source], [sink])
    return sink.read(sizes[1], np.float32).tolist()


def wake_word(path):
    from pymicro_wakeword import MicroWakeWord, MicroWakeWordFeatures, Model

    word = MicroWakeWord.from_builtin(Model.OKAY_NABU)
    features = MicroWakeWordFeatures().process_streaming(np.fromfile(path, np.uint8).tobytes())
    return [word.process_streaming_prob(each) for each in features]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
