"""Canary probes: fixed prompts through each of a worker's paths, held against recorded log-probabilities.

Nothing here sees a user's request, so reports can be shared freely.
"""

import hashlib
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Protocol, Self

import msgspec
import numpy as np

from kvcache import InvalidArgument, InvalidState, KVFenceError

PATHS = ("cold", "cached", "host", "disk", "transferred")
FORMAT, VERSION = "kvfence-canaries", 1
MARGIN = 8.0  # the tolerance is this many times the largest deviation seen while recording
MIN_TOLERANCE = 1e-4  # fp32 rounding that recording may not show, as under another thread count

Tokens = Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(min_length=1)]
Outcome = Literal["passed", "deviated", "other setup", "not taken", "error"]


class BadReference(InvalidArgument):
    """The file cannot be read, is damaged, or is not a reference of this version."""


class Canary(msgspec.Struct, frozen=True):
    prompt: Tokens  # its KV comes by the path under test
    tail: Tokens  # computed on top of that KV, and scored


class Observation(msgspec.Struct, frozen=True):
    path: str  # by the cache's own counts, where all of the prompt's KV came from; anything else if it was mixed
    logprobs: list[float]  # any fixed list of the tail's, such as the largest few at each position
    setup: dict[str, str]  # all that the numbers may depend on: weights, dtype, hardware, context limit


class Prober(Protocol):
    """A live worker, as an engine lets the canaries see it."""

    @property
    def paths(self) -> Iterable[str]:
        """Those of `PATHS` that it has."""

    def probe(self, canary: Canary, path: str) -> Observation:
        """Raises a `KVFenceError` if the worker fails to answer."""

    def forget(self, canary: Canary, path: str) -> None:
        """Discard the pages kept for this probe, so that the next one starts afresh."""


class Audit(Protocol):
    """What `audit_sampler` returns."""

    @property
    def passed(self) -> bool: ...


class Result(msgspec.Struct, frozen=True):
    canary: int
    path: str
    outcome: Outcome
    deviation: float | None = None  # the largest difference in a log-probability
    differences: tuple[str, ...] = ()  # the keys in which the worker's setup is not the reference's


class CanaryReport(msgspec.Struct, frozen=True):
    results: list[Result]
    tolerance: float

    @property
    def passed(self) -> bool:
        """Some probe ran, and none failed. See `unchecked` for the paths that this says nothing of."""
        return bool(self.paths("passed")) and not self.paths("deviated", "other setup", "error")

    @property
    def unchecked(self) -> list[str]:
        return [path for path in self.paths("not taken", "error") if path not in self.paths("passed", "deviated")]

    def paths(self, *outcomes: Outcome) -> list[str]:
        return list(dict.fromkeys(result.path for result in self.results if result.outcome in outcomes))


class CanaryReference(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a healthy worker of one setup answers, and how far its answers differ from each other."""

    setup: dict[str, str]
    tolerance: Annotated[float, msgspec.Meta(gt=0)]
    answers: Annotated[list[tuple[Canary, list[float]]], msgspec.Meta(min_length=1)]

    @classmethod
    def record(
        cls, prober: Prober, canaries: Iterable[Canary], *, rounds: int = 2, max_tolerance: float = 0.05
    ) -> Self:
        """Take the cold answers, and calibrate on every path. The worker must be healthy, and take each path."""
        first = [(canary, prober.probe(canary, "cold")) for canary in canaries]
        if not first or rounds < 1:
            raise InvalidArgument("recording needs at least one canary and one round")
        draft = cls(first[0][1].setup, math.inf, [(canary, seen.logprobs) for canary, seen in first])
        try:  # as `load` would, so that whatever is recorded can be saved and loaded
            draft = msgspec.convert(msgspec.to_builtins(draft, enc_hook=lambda array: array.tolist()), cls)
        except (AttributeError, msgspec.ValidationError) as error:
            raise InvalidArgument(f"a canary or its observation is malformed: {error}") from None
        results = [result for _ in range(rounds) for result in draft.check(prober).results]
        if bad := next((result for result in results if result.outcome != "passed"), None):
            raise InvalidState(f"cannot calibrate: the outcome on the {bad.path} path was {bad.outcome!r}")
        worst = max(results, key=lambda result: result.deviation or 0)
        if (tolerance := max(MARGIN * (worst.deviation or 0), MIN_TOLERANCE)) > max_tolerance:
            raise InvalidState(
                f"the {worst.path} path is {worst.deviation:.3g} away from the first cold answer. Either the worker"
                f" is faulty, or its arithmetic is coarse (16 bits) and needs a max_tolerance over {tolerance:.3g}"
            )
        return cls(draft.setup, tolerance, draft.answers)

    def check(self, prober: Prober, paths: Iterable[str] | None = None) -> CanaryReport:
        """Probe with every canary, by default on all of the worker's paths."""
        available = list(prober.paths)
        chosen = available if paths is None else list(paths)
        if not chosen or not set(chosen) <= set(available):
            raise InvalidArgument(f"paths must be some of this worker's: {', '.join(available)}")
        results = [self._probe(prober, number, path) for path in chosen for number in range(len(self.answers))]
        return CanaryReport(results, self.tolerance)

    def save(self, path: str | os.PathLike[str]) -> None:
        body = msgspec.json.encode(self)
        partial = Path(f"{os.fspath(path)}.{os.getpid()}.partial")
        partial.write_bytes(msgspec.json.encode(_File(FORMAT, VERSION, _digest(self), msgspec.Raw(body))))
        partial.replace(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            file = msgspec.json.decode(Path(path).read_bytes(), type=_File)
            if (file.format, file.version) != (FORMAT, VERSION):
                raise ValueError(f"it is {file.format!r} version {file.version}, not {FORMAT!r} version {VERSION}")
            reference = msgspec.json.decode(file.reference, type=cls)
            if _digest(reference) != file.sha256:
                raise ValueError("its checksum is wrong")
        except (OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
            raise BadReference(f"cannot use the canary reference {os.fspath(path)}: {error}") from None
        return reference

    def _probe(self, prober: Prober, number: int, path: str) -> Result:
        canary, expected = self.answers[number]
        try:
            seen = prober.probe(canary, path)
        except KVFenceError:
            return Result(number, path, "error")
        if differences := sorted({key for key, _ in self.setup.items() ^ seen.setup.items()}):
            return Result(number, path, "other setup", differences=tuple(differences))
        if seen.path != path:
            return Result(number, path, "not taken")
        deviation = math.inf
        if len(seen.logprobs) == len(expected) > 0 and np.isfinite([seen.logprobs, expected]).all():
            deviation = float(np.abs(np.subtract(seen.logprobs, expected)).max())
        if deviation < self.tolerance:
            return Result(number, path, "passed", deviation)
        prober.forget(canary, path)
        return Result(number, path, "deviated", deviation)


class Diagnosis(msgspec.Struct, frozen=True):
    faults: dict[str, str]  # the evidence for each of "routing", "kv", "model", "worker" and "sampler" that has any
    unchecked: list[str]  # what the evidence says nothing of

    @property
    def healthy(self) -> bool:
        """No fault was found, and at least the cold path was seen to work."""
        return not self.faults and "cold" not in self.unchecked


def diagnose(report: CanaryReport, audit: Audit | None = None, num_misrouted: int | None = None) -> Diagnosis:
    """Say where the fault lies. `num_misrouted` is the rise in the router's `misrouted` since the last diagnosis.

    Probes read log-probabilities, which no sampler touches, and a worker with another setup is never scored. So
    the three kinds of evidence do not mask each other.
    """
    faults, routing = {}, []
    if differences := sorted({key for result in report.results for key in result.differences}):
        routing.append(f"probes reached a worker that differs from the reference in {', '.join(differences)}")
    if num_misrouted:
        routing.append(f"requests reached a worker set up for another context length (refusals: {num_misrouted})")
    if routing:
        faults["routing"] = "; ".join(routing)
    if "cold" in (deviated := report.paths("deviated")):
        faults["model"] = "answers deviate with no KV reused or moved: suspect the weights, kernels or device"
    elif deviated:
        control = "while cold ones do not" if "cold" in report.paths("passed") else "with no cold probe to compare"
        faults["kv"] = f"answers deviate on the paths {', '.join(deviated)}, {control}"
    if errors := report.paths("error"):
        faults["worker"] = f"probes got no answer on the paths {', '.join(errors)}"
    if audit is not None and not audit.passed:
        faults["sampler"] = "the sampler's audit failed"
    missing = [name for name, evidence in (("sampler", audit), ("router", num_misrouted)) if evidence is None]
    return Diagnosis(faults, report.unchecked + missing)


class _File(msgspec.Struct):
    format: str
    version: int
    sha256: str = ""
    reference: msgspec.Raw = msgspec.Raw(b"null")


def _digest(reference: CanaryReference) -> str:
    """Of the values, in a binary form, so that reformatting the file does not change it."""
    return hashlib.sha256(msgspec.msgpack.encode(reference, order="sorted")).hexdigest()
