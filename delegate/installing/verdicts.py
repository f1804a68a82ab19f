"""Whether a model is faster with the delegate. It is timed once, and the result is cached."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace

from delegate.installing.recipe import AddedDelegate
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

    def __init__(self, identity: str | None, options: Options) -> None:
        """`identity` covers all that decides the stock speed, apart from the machine.

        With none, no verdict is kept.
        """
        choices = replace(options, serialization_dir=None, model_token=None, cache_allowed=True)
        self._is_kept = identity is not None
        self._subject = identity, choices, core_count()
        self._is_forced, self._cache = options.forces_backend, Cache(options)

    def recall(self, report: Report) -> SpeedVerdict | None:
        if not self._is_kept:
            return None
        key = self._key(report)
        times = _known.get(key) or json.loads(bytes(self._cache.read(key) or b"[]"))
        return SpeedVerdict(*times) if times else None

    def judge(
        self, gpu: AddedDelegate, ours: Callable[[AddedDelegate], Call], stock: Callable[[], Call]
    ) -> SpeedVerdict:
        """Recalls the verdict, or else times a call of each of two new copies of the model."""
        if verdict := self.recall(gpu.report):
            return verdict
        with AddedDelegate(gpu.options) as spare:
            call = ours(spare)
            call()  # it may compile, and so choose the device
            return self.recall(spare.report) or self._measure(spare.report, call, stock())

    def _measure(self, report: Report, ours: Call, stock: Call) -> SpeedVerdict:
        stock()  # a first call may pack weights
        timings, key = time_in_turns([ours, stock], SECONDS_EACH), self._key(report)
        times = [timing.median_ms for timing in timings]
        if self._is_kept:
            _known[key] = times
            self._cache.write(key, [json.dumps(times).encode()])
        return SpeedVerdict(*times)

    def _key(self, report: Report) -> str:
        chosen = None if self._is_forced else devices_in_use(report)
        return repr(("verdict", self._subject, report.device, chosen))
