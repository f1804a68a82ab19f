"""Whether a model is faster with the delegate. It is timed once, and the result is cached."""

import json
from dataclasses import dataclass, replace

from delegate.installing.recipe import Recipe
from delegate.measuring.timing import Call, time_in_turns
from delegate.options import Options
from delegate.process.cores import core_count
from delegate.report import Report, devices_in_use
from delegate.runtime.cache import Cache

SECONDS_EACH = 0.3

_known: dict[str, list[float]] = {}  # for a process that has no cache


@dataclass(frozen=True)
class SpeedVerdict:
    """A model's time with the delegate, and without it."""

    ours: float  # in milliseconds
    stock: float

    @property
    def is_loss(self) -> bool:
        return self.ours >= self.stock

    def __str__(self) -> str:
        times = f"{self.stock:.3g} ms to our {self.ours:.3g} ms"
        return f"using the stock interpreter, which took {times}"


class SpeedVerdicts:
    """One model's verdicts. Each is for the devices that ran it, which AUTO chooses late."""

    def __init__(self, recipe: Recipe, options: Options) -> None:
        choices = replace(options, serialization_dir=None, model_token=None, cache_allowed=True)
        self._subject = recipe.identity(), choices, core_count()
        self._is_forced, self._cache = options.forces_backend, Cache(options)

    def recall(self, report: Report) -> SpeedVerdict | None:
        key = self._key(report)
        times = _known.get(key) or json.loads(bytes(self._cache.read(key) or b"[]"))
        return SpeedVerdict(*times) if times else None

    def measure(self, report: Report, ours: Call, stock: Call) -> SpeedVerdict:
        """Times both calls, and caches the verdict.

        `ours` has run once, and the report is from after that.
        """
        stock()  # a first call may pack weights
        timings, key = time_in_turns([ours, stock], SECONDS_EACH), self._key(report)
        times = _known[key] = [timing.median_ms for timing in timings]
        self._cache.write(key, [json.dumps(times).encode()])
        return SpeedVerdict(*times)

    def _key(self, report: Report) -> str:
        chosen = None if self._is_forced else devices_in_use(report)
        return repr(("verdict", self._subject, report.device, chosen))
