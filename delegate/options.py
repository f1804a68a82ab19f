"""The delegate's options, and how they are read from strings under our keys or TFLite's."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from numbers import Integral
from typing import Any, ClassVar

from delegate import gpu_backend
from delegate.gpu_backend import GpuBackend, parse_name
from delegate.process import interrupts

CL_ONLY, GL_ONLY, ENABLE_QUANT, ALL_FLAGS = 2, 4, 1, 15
PRIORITY_AUTO, PRIORITY_MAX_PRECISION, HIGHEST_PRIORITY = 0, 1, 3
PRIORITY_KEYS = ("inference_priority1", "inference_priority2", "inference_priority3")
BOOLEANS = {"1": True, "true": True, "yes": True, "on": True}


class InferencePreference(IntEnum):
    FAST_SINGLE_ANSWER = 0
    SUSTAINED_SPEED = 1
    BALANCED = 2

    @classmethod
    def parse(cls, text: str) -> InferencePreference:
        name = text.strip().upper().removeprefix("INFERENCE_PREFERENCE_")
        if name not in cls.__members__:
            choices = ", ".join(cls.__members__).lower()
            raise ValueError(f"unknown inference_preference {text!r}; choose from {choices}")
        return cls[name]


@dataclass(frozen=True)
class Options:
    """The settings of one delegate.

    A wrong type raises TypeError and a wrong value ValueError. docs/api.md has each field.
    """

    GpuBackend: ClassVar = gpu_backend.GpuBackend
    INFERENCE_PREFERENCE_FAST_SINGLE_ANSWER: ClassVar = InferencePreference.FAST_SINGLE_ANSWER
    INFERENCE_PREFERENCE_SUSTAINED_SPEED: ClassVar = InferencePreference.SUSTAINED_SPEED

    backend: gpu_backend.BackendName = gpu_backend.GpuBackend.UNSET
    device: int | str | None = None
    precision_loss_allowed: bool = False
    quantized_models_allowed: bool = True
    inference_preference: InferencePreference = InferencePreference.FAST_SINGLE_ANSWER
    serialization_dir: str | os.PathLike[str] | None = None
    model_token: str | None = None
    max_delegated_partitions: int | None = None
    min_nodes_per_partition: int = 0
    num_threads: int | None = None
    cache_allowed: bool = True
    profiling: bool = False
    keep_tensors: Sequence[str | int] = ()
    dynamic_quantization_allowed: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.backend, str):
            object.__setattr__(self, "backend", gpu_backend.parse_name(self.backend))
        else:
            self._choose("backend", gpu_backend.GpuBackend)
        self._choose("inference_preference", InferencePreference)
        for name in (
            "precision_loss_allowed",
            "quantized_models_allowed",
            "cache_allowed",
            "profiling",
            "dynamic_quantization_allowed",
        ):
            self._require_type(name, bool, "True or False")
        self._require_type("serialization_dir", str | os.PathLike | None, "a path or None")
        self._require_type("model_token", str | None, "a string or None")
        self._require_count("min_nodes_per_partition", 0)
        for name in ("max_delegated_partitions", "num_threads"):
            if getattr(self, name) is not None:
                self._require_count(name, 1)
        if isinstance(self.device, str):
            if not self.device.strip():
                raise ValueError("device must be an index or part of a name, not an empty string")
        elif self.device is not None:
            self._require_count("device", 0)
        self._require_type("keep_tensors", list | tuple, "a list of names and indices")
        object.__setattr__(self, "keep_tensors", tuple(map(_name_or_index, self.keep_tensors)))

    @property
    def forces_backend(self) -> bool:
        return isinstance(self.backend, str) or self.backend.is_forced

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> Options:
        """Makes options from our field names and the stock GPU delegate's keys.

        The values may be strings.
        """
        return cls(**parse_entries(entries))

    def _choose(self, name: str, choices: Any) -> None:
        value = getattr(self, name)
        if isinstance(value, str):
            value = choices.parse(value)
        elif isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name} must be a {choices.__name__} or its name, not {value!r}")
        elif value not in list(choices):
            known = ", ".join(f"{each.value} ({each.name})" for each in choices)
            raise ValueError(f"unknown {name} {value}; choose from {known}")
        object.__setattr__(self, name, choices(value))

    def _require_type(self, name: str, expected: Any, wording: str) -> None:
        if not isinstance(getattr(self, name), expected):
            raise TypeError(f"{name} must be {wording}, not {getattr(self, name)!r}")

    def _require_count(self, name: str, least: int) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name} must be an integer, not {value!r}")
        if int(value) < least:
            raise ValueError(f"{name} must be at least {least}, not {value}")
        object.__setattr__(self, name, int(value))


def _name_or_index(tensor: object) -> str | int:
    if isinstance(tensor, bool) or not isinstance(tensor, str | Integral):
        raise TypeError(f"keep_tensors takes names and indices, not {tensor!r}")
    if not tensor if isinstance(tensor, str) else int(tensor) < 0:
        raise ValueError(f"keep_tensors takes names, and indices from 0, not {tensor!r}")
    return tensor if isinstance(tensor, str) else int(tensor)


BOOLEANS |= {"0": False, "false": False, "no": False, "off": False}


def _integer(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ValueError("it must be an integer") from None


def _boolean(text: str) -> bool:
    if text.lower() not in BOOLEANS:
        raise ValueError("it must be true or false")
    return BOOLEANS[text.lower()]


def _number_or_name(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def _numbers_or_names(text: str) -> list[int | str]:
    return [_number_or_name(each.strip()) for each in text.split(",") if each.strip()]


def _integer_or_boolean(text: str) -> int:
    return int(BOOLEANS[text.lower()]) if text.lower() in BOOLEANS else _integer(text)


def _optional(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    # load_delegate passes each value through str(), so None arrives as "None".
    return lambda text: None if text in ("", "None", "none") else parse(text)


_PARSERS: dict[str, Callable[[str], Any]] = {
    "backend": _number_or_name,
    "device": _optional(_number_or_name),
    "precision_loss_allowed": _boolean,
    "quantized_models_allowed": _boolean,
    "inference_preference": _number_or_name,
    "serialization_dir": _optional(str),
    "model_token": _optional(str),
    "max_delegated_partitions": _optional(_integer),
    "min_nodes_per_partition": _integer,
    "num_threads": _optional(_integer),
    "cache_allowed": _boolean,
    "profiling": _boolean,
    "keep_tensors": _numbers_or_names,
    "dynamic_quantization_allowed": _boolean,
    "is_precision_loss_allowed": _integer_or_boolean,
    "experimental_flags": _integer,
    **dict.fromkeys(PRIORITY_KEYS, _integer),
}


def parse_entries(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Turns options as people pass them to load_delegate into the keyword arguments for Options."""
    if not isinstance(entries, Mapping):
        raise TypeError(f"options must be a mapping, not {entries!r}")
    fields = {}
    for key, value in entries.items():
        if key not in _PARSERS:
            (nearest,) = difflib.get_close_matches(str(key).lower(), _PARSERS, 1, cutoff=0)
            raise ValueError(f"unknown option {key!r}; the nearest known one is {nearest!r}")
        try:
            fields[key] = _PARSERS[key](value.strip()) if isinstance(value, str) else value
        except ValueError as error:
            interrupts.reraise(error)
            raise ValueError(f"option {key} is {value!r}: {error}") from None
    for source, name, value in _implied_by_stock_keys(fields):
        if name == "backend" and isinstance(fields.get(name), str):
            fields[name] = parse_name(fields[name])
        if fields.setdefault(name, value) != value:
            raise ValueError(f"options {source} and {name} contradict each other")
    # TFLite's own conventions for these two numbers.
    if isinstance(fields.get("max_delegated_partitions"), int):
        fields["max_delegated_partitions"] = max(fields["max_delegated_partitions"], 1)
    if fields.get("num_threads") == -1:
        fields["num_threads"] = None
    return fields


def _implied_by_stock_keys(fields: dict[str, Any]) -> list[tuple[str, str, Any]]:
    """Removes the stock delegate's keys, and gives (key, our field, value) for what they mean."""

    def take(key: str, default: int) -> int:
        value = fields.pop(key, default)
        if not isinstance(value, int):
            raise ValueError(f"option {key} is {value!r}: it must be an integer")
        return value

    implied: list[tuple[str, str, Any]] = []
    first_given = PRIORITY_KEYS[0] in fields
    priorities = list(map(take, PRIORITY_KEYS, (PRIORITY_MAX_PRECISION, 0, 0)))
    ranked = [priority for priority in priorities if priority != PRIORITY_AUTO]
    in_range = all(0 <= priority <= HIGHEST_PRIORITY for priority in priorities)
    if not (in_range and ranked and priorities[: len(set(ranked))] == ranked):
        raise ValueError(
            f"inference priorities {priorities} must be different values from 1 to 3, "
            "with 0 only after them"
        )
    loss = take("is_precision_loss_allowed", -1)
    if loss != -1:
        implied.append(("is_precision_loss_allowed", "precision_loss_allowed", bool(loss)))
    elif first_given:
        lossy = priorities[0] != PRIORITY_MAX_PRECISION
        implied.append((PRIORITY_KEYS[0], "precision_loss_allowed", lossy))
    if "experimental_flags" in fields:
        flags = take("experimental_flags", 0)
        if not 0 <= flags <= ALL_FLAGS:
            raise ValueError(f"option experimental_flags is {flags}: it must be 0 to {ALL_FLAGS}")
        implied.append(
            ("experimental_flags", "quantized_models_allowed", bool(flags & ENABLE_QUANT))
        )
        if flags & (CL_ONLY | GL_ONLY):
            backend = GpuBackend.OPENCL if flags & CL_ONLY else GpuBackend.OPENGL
            implied.append(("experimental_flags", "backend", backend))
    return implied
