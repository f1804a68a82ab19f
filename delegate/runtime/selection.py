"""The devices that a delegate's options allow, in order, and what has become of each."""

import logging
from collections.abc import Iterator
from functools import cache

from delegate.backends import hardware, registry
from delegate.errors import BackendUnavailableError
from delegate.gpu_backend import BackendName, GpuBackend
from delegate.options import Options
from delegate.process import forking, interrupts
from delegate.report import Attempt, DeviceKind
from delegate.runtime import candidates
from delegate.runtime.cache import Cache
from delegate.runtime.candidates import Candidate

log = logging.getLogger(__name__)

TRIED_BY_UNSET = (GpuBackend.OPENCL, GpuBackend.OPENGL)
BESIDE_VULKAN = (GpuBackend.CUDA, GpuBackend.ROCM, GpuBackend.OPENCL, GpuBackend.OPENGL)


def _rank(candidate: Candidate) -> tuple[bool, ...]:
    info = candidate.info
    return info.is_software, info.is_slow, info.kind is not DeviceKind.DISCRETE_GPU


class Selector:
    """One delegate's way down its candidates. A backend is listed when its turn comes."""

    def __init__(self, options: Options) -> None:
        self.attempts: list[Attempt] = []
        self.is_auto = options.backend is GpuBackend.AUTO
        self.is_forced = options.forces_backend
        self.settled: dict[str, Candidate] = {}  # where each partition has answered
        self._options, self._cache, self._failed = options, Cache(options), set[Candidate]()
        self._lists: dict[BackendName, list[Candidate]] = {}
        names = cache(hardware.device_names)
        self._may_have_gpu = cache(lambda backend: hardware.may_have_gpu(backend, names()))
        self._lock = forking.renewed_lock()
        if (first := next(self._usable(), None)) is None:
            raise BackendUnavailableError("; ".join(map(str, self.attempts)))
        self._adopt(first)

    def remaining(self) -> list[Candidate]:
        """The candidates that run kernels and have not failed."""
        with self._lock:
            return [each for each in self._usable() if each.runs_kernels]

    def cpu(self) -> Candidate | None:
        """The CPU's compiled kernels, unless they are missing or have failed."""
        with self._lock:
            found = self._matching(GpuBackend.CPU, filtered=False)
            usable = (x for x in found if x.runs_kernels and x not in self._failed)
            return next(filter(self._starts, usable), None)

    def move_on(self, failed: Candidate, reason: str) -> bool:
        """Gives a device up, if the options allow another. The NumPy references are none."""
        if self.is_forced:
            return False
        with self._lock:
            others = (x for x in self._usable() if x is not failed and x.runs_kernels)
            if (successor := next(others, None)) is None:
                return False
            log.warning("%s failed, so %s is next: %s", failed.info, successor.info, reason)
            self._failed.add(failed)
            self.settled = {key: x for key, x in self.settled.items() if x is not failed}
            self.pass_over(failed, reason)
            self._adopt(successor)
            return True

    def has_working_gpu(self) -> bool:
        """Whether a candidate besides the CPU starts."""
        return any(not x.is_cpu and (x.listed_identity or self._starts(x)) for x in self._usable())

    def pass_over(self, candidate: Candidate, reason: str) -> None:
        self._record(candidate.info.backend, candidate.info.name, reason)

    def _adopt(self, first: Candidate) -> None:
        self.first = first
        log.info("using %s", first.info)
        if self._options.backend is GpuBackend.UNSET and first.info.is_slow and not first.is_cpu:
            log.warning(
                "delegate is running on %s, which is likely to be slower than no delegate; "
                "choose GpuBackend.AUTO, or set DELEGATE_BACKEND=auto, to avoid such devices",
                first.info,
            )

    def _usable(self) -> Iterator[Candidate]:
        """Whether a candidate may be chosen.

        AUTO starts a GPU only when it has a model to try on it.
        """
        for each in self._in_order():
            if each.problem:
                self.pass_over(each, f"it did not start: {each.problem}")
            elif each not in self._failed and (
                (self.is_auto and not each.is_cpu) or self._starts(each)
            ):
                yield each

    def _starts(self, candidate: Candidate) -> bool:
        try:
            candidate.open()
        except Exception as error:
            interrupts.reraise(error)
            self.pass_over(candidate, f"it did not start: {error}")
            self._failed.add(candidate)
        return candidate not in self._failed

    def _in_order(self) -> Iterator[Candidate]:
        if self.is_forced:
            yield from self._matching(self._options.backend)
            return
        names: list[BackendName] = [*TRIED_BY_UNSET]
        if self.is_auto:
            names = [x.name for x in registry.list_backends() if x.name is not GpuBackend.CPU]
        slow: list[Candidate] = []
        for name in names:
            for each in self._fast(name):
                self._note_slow(slow, "a faster device comes first")
                if self.is_auto and (twin := self._safer_twin(each)):
                    why = "a lost Vulkan device aborts the process"
                    self.pass_over(each, f"{why}, and {twin.info.backend} reaches the same GPU")
                else:
                    yield each
            slow += [x for x in self._matching(name) if x.info.is_slow] if self._has(name) else []
        if self.is_auto:
            self._note_slow(slow, "AUTO never takes such a device")
        else:
            for each in (x for x in slow if not x.info.is_software):
                software = [x for x in slow if x.info.is_software]
                self._note_slow(software, "a hardware GPU comes first")
                yield each
            for name in names:
                yield from (x for x in self._matching(name) if x.info.is_software or x not in slow)
        # A device that was asked for and does not exist is an error, not a reason to fall back.
        matched = any(self._matching(name) for name in names if name in self._lists)
        yield from self._matching(GpuBackend.CPU, filtered=not matched)

    def _fast(self, name: BackendName) -> list[Candidate]:
        if self._has(name):
            return [each for each in self._matching(name) if not each.info.is_slow]
        if self.is_auto:
            self._record(name, None, f"no GPU for it is in {hardware.DEVICES}")
        return []

    def _has(self, name: BackendName) -> bool:
        """Whether the backend may have a hardware device, or one that the options name."""
        if isinstance(name, str) or self._options.device is not None:
            return True
        return registry.get_backend(name).is_loaded or self._may_have_gpu(name)

    def _safer_twin(self, candidate: Candidate) -> Candidate | None:
        """Another API's device that may be the same GPU as a Vulkan one."""
        names = BESIDE_VULKAN if candidate.info.backend is GpuBackend.VULKAN else ()
        others = (each for name in names for each in self._fast(name) if not each.problem)
        return next((x for x in others if hardware.may_be_same_gpu(x.info, candidate.info)), None)

    def _matching(self, name: BackendName, filtered: bool = True) -> list[Candidate]:
        """The backend's devices that match the options, best first."""
        if name not in self._lists:
            self._lists[name] = self._list(name)
        found, wanted = self._lists[name], self._options.device if filtered else None
        matching = [
            each
            for position, each in enumerate(found)
            if wanted in (None, position)
            or (isinstance(wanted, str) and wanted.strip().lower() in each.info.name.lower())
        ]
        if found and not matching:
            names = ", ".join(f"{i}: {each.info.name}" for i, each in enumerate(found))
            self._record(name, None, f"no device matches {wanted!r}; it has {names}")
        return sorted(matching, key=_rank)

    def _list(self, name: BackendName) -> list[Candidate]:
        """Lists a backend's devices.

        Only a backend that we may yet reject is worth another process.

        Another package's backend is listed here, as its devices do nothing until they are started.
        """
        try:
            if name is GpuBackend.CPU:
                return candidates.on_the_cpu(self._cache)
            if isinstance(name, str) or self.is_forced:
                return candidates.loaded(name)
            if registry.get_backend(name).is_loaded or not self._has(name):
                return candidates.loaded(name)
            return candidates.listed(name, self._cache)
        except BackendUnavailableError as error:
            self._record(name, None, str(error))
            return []

    def _note_slow(self, slow: list[Candidate], why: str) -> None:
        for each in slow:
            software = each.info.is_software
            kind = "a software driver" if software else "slower than its own processor"
            self.pass_over(each, f"it is {kind}, and {why}")

    def _record(self, backend: BackendName, device: str | None, reason: str) -> None:
        attempt = Attempt(backend, device, reason)
        if attempt not in self.attempts:
            log.info("not using %s", attempt)
            self.attempts.append(attempt)
