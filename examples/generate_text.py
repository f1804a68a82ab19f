"""Continues a prompt, with a language model that has prefill and decode signatures.

It needs `pip install "tokenizers>=1"`, and the tokenizer.json that was published with the model.

python examples/generate_text.py model.tflite tokenizer.json "Once upon a time"
"""

import time
from typing import Any

import click
import numpy as np
from ai_edge_litert import compiled_model as litert
from tokenizers import Tokenizer

from delegate import load_delegate

FILE = click.Path(exists=True, dir_okay=False)


class Signature:
    """One signature of the model, with a buffer for each of its inputs and outputs.

    Each part of the KV cache has one buffer in all signatures, in and out. So nothing copies the
    cache, and a step writes only its new rows.
    """

    def __init__(self, model: Any, key: str, cache: dict[str, Any]) -> None:
        self._model, self._key = model, key
        self._details, results = (
            model.get_input_tensor_details(key),
            model.get_output_tensor_details(key),
        )
        for name in self._details.keys() & results.keys() - cache.keys():
            cache[name] = model.create_input_buffer_by_name(key, name)
            cache[name].write(self._zeros(name))
        self._inputs = {
            x: cache.get(x) or model.create_input_buffer_by_name(key, x) for x in self._details
        }
        self._outputs = {
            x: cache.get(x) or model.create_output_buffer_by_name(key, x) for x in results
        }
        self._words = results["logits"]["shape"][-1] if "logits" in results else 0
        self.length = self._details["tokens"]["shape"][1]

    def step(self, tokens: list[int], start: int) -> None:
        """Adds tokens to the cache. Later steps overwrite what the padding leaves there."""
        padded, places = (
            self._zeros("tokens"),
            np.arange(start, start + self.length, dtype=np.int32),
        )
        padded[0, : len(tokens)] = tokens
        self._inputs["tokens"].write(padded)
        self._inputs["input_pos"].write(places)
        if "mask" in self._inputs:
            mask = self._zeros("mask")
            seen = np.arange(mask.shape[-1]) <= places[:, np.newaxis]
            mask[...] = seen if mask.dtype == bool else np.where(seen, 0, -1e30)
            self._inputs["mask"].write(mask)
        self._model.run_by_name(self._key, self._inputs, self._outputs)

    def likeliest_token(self) -> int:
        return int(self._outputs["logits"].read(self._words, np.float32).argmax())

    def _zeros(self, name: str) -> Any:
        return np.zeros(self._details[name]["shape"], self._details[name]["dtype"])


@click.command(help=__doc__)
@click.argument("model", type=FILE)
@click.argument("tokenizer_file", type=FILE)
@click.argument("prompt")
@click.option("--tokens", "count", type=click.IntRange(1), default=64, help="How many to add.")
@click.option("--threads", type=click.IntRange(1), default=2)
@click.option("--stock", is_flag=True, help="Run without the delegate, to compare.")
def main(
    model: str, tokenizer_file: str, prompt: str, count: int, threads: int, stock: bool
) -> None:
    tokenizer = Tokenizer.from_file(tokenizer_file).compile()
    if not (tokens := list(tokenizer.encode(prompt).ids)):
        raise click.ClickException("the prompt is empty")
    options = litert.Options(cpu_options=litert.CpuOptions(num_threads=threads))
    gpu = None if stock else load_delegate({"backend": "auto"})
    compiled = (gpu.compiled_model if gpu else litert.CompiledModel.from_file)(
        model, options=options
    )
    names, cache = compiled.get_signature_list(), dict[str, Any]()
    prefills = [name for name in names if name.startswith("prefill")]
    if not (prefills and "decode" in names):
        raise click.ClickException("the model needs prefill and decode signatures")
    prefill, decode = (Signature(compiled, key, cache) for key in (prefills[0], "decode"))

    for start in range(0, len(tokens) - 1, prefill.length):
        prefill.step(tokens[start : start + prefill.length], start)
    decode.step(tokens[-1:], len(tokens) - 1)  # untimed, as the first call may compile
    began = time.perf_counter()
    for _ in range(count):
        decode.step(tokens[-1:], len(tokens) - 1)
        tokens.append(decode.likeliest_token())
    rate = count / (time.perf_counter() - began)
    click.echo(tokenizer.decode(tokens))
    device = gpu.report.device if gpu else "the stock kernels"
    click.echo(f"{rate:.1f} tokens a second on {device}")


if __name__ == "__main__":
    main()
