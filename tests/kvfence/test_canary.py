"""The canaries' logic, over a scripted worker. tests/reference has them on real ones."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest

from kvcache import InvalidArgument, InvalidState, OperationFailed
from kvfence.canary import MARGIN, MIN_TOLERANCE, PATHS, BadReference, Canary, CanaryReference, Observation, diagnose

CANARIES = [Canary([1, 2, 3], [4]), Canary([5, 6], [7, 8])]
GOOD, BAD = SimpleNamespace(passed=True), SimpleNamespace(passed=False)


class Scripted:
    """For each path: how far off its answer is, another path that it takes, or an error."""

    paths = PATHS

    def __init__(self, context_limit="4096", **script):
        self.script, self.setup, self.forgotten = script, {"model": "m", "context_limit": context_limit}, []

    def probe(self, canary, path):
        step = self.script.get(path, 0)
        if isinstance(step, Exception):
            raise step
        taken, error = (step, 0) if isinstance(step, str) else (path, step)
        return Observation(taken, [-0.1 * sum(canary.prompt), -2.0 + error], self.setup)

    def forget(self, canary, path):
        self.forgotten.append(path)


@pytest.fixture
def reference():
    return CanaryReference.record(Scripted(host=1e-3), CANARIES)


def test_the_tolerance_follows_the_platform_s_noise(reference):
    assert reference.tolerance == pytest.approx(MARGIN * 1e-3)
    assert CanaryReference.record(Scripted(), CANARIES).tolerance == MIN_TOLERANCE
    assert reference.check(Scripted(disk=-0.007)).passed
    assert not reference.check(Scripted(disk=-0.009)).passed


@pytest.mark.parametrize("step", [0.5, math.nan, "cached", OperationFailed()])
def test_a_faulty_worker_is_no_reference(step):
    with pytest.raises(InvalidState, match="disk path"):
        CanaryReference.record(Scripted(disk=step), CANARIES)


@pytest.mark.parametrize("error", [1, math.nan, -math.inf])
def test_a_deviation_fails_and_its_pages_are_dropped(reference, error):
    report = reference.check(worker := Scripted(host=error))
    assert not report.passed and report.paths("deviated") == ["host"] and worker.forgotten == ["host"] * 2


def test_an_answer_of_another_length_deviates(reference):
    longer = CanaryReference(reference.setup, 1.0, [(CANARIES[0], [-0.6, -2.0, -3.0])])
    assert longer.check(Scripted()).paths("deviated") == list(PATHS)


def test_a_right_answer_by_another_path_proves_nothing(reference):
    worker = Scripted(disk="cached")
    assert reference.check(worker).unchecked == ["disk"]
    assert not reference.check(worker, ["disk"]).passed
    assert diagnose(reference.check(worker)).unchecked == ["disk", "sampler", "router"]


@pytest.mark.parametrize(
    ("worker", "audit", "num_misrouted", "faults"),
    [
        (Scripted(), GOOD, 0, set()),
        (Scripted(transferred=1), GOOD, 0, {"kv"}),
        (Scripted(), BAD, 0, {"sampler"}),
        (Scripted(), GOOD, 3, {"routing"}),
        (Scripted("1000000", cold=1, cached=1), GOOD, 0, {"routing"}),
        (Scripted(cold=1, cached=1), GOOD, 0, {"model"}),
        (Scripted(disk=OperationFailed("secret")), GOOD, 0, {"worker"}),
        (Scripted(cached=1), BAD, 1, {"kv", "sampler", "routing"}),
    ],
)
def test_diagnosis(reference, worker, audit, num_misrouted, faults):
    diagnosis = diagnose(report := reference.check(worker), audit, num_misrouted)
    assert set(diagnosis.faults) == faults and diagnosis.healthy == (not faults)
    assert "secret" not in repr((report, diagnosis))


def test_a_worker_that_took_no_path_is_not_called_healthy(reference):
    diagnosis = diagnose(reference.check(Scripted(**dict.fromkeys(PATHS, "elsewhere"))), GOOD, 0)
    assert not diagnosis.faults and not diagnosis.healthy


def test_a_reference_survives_saving_and_reformatting(reference, tmp_path):
    reference.save(file := tmp_path / "canaries.json")
    assert CanaryReference.load(file) == reference and list(tmp_path.iterdir()) == [file]
    file.write_text(json.dumps(json.loads(file.read_text()), indent=2, sort_keys=True))
    assert CanaryReference.load(file) == reference


def test_no_truncated_or_altered_file_gives_another_reference(reference, tmp_path):
    reference.save(file := tmp_path / "canaries.json")
    whole = file.read_bytes()
    for n in range(len(whole)):
        file.write_bytes(whole[:n])
        with pytest.raises(BadReference, match=r"canaries\.json"):
            CanaryReference.load(file)
        file.write_bytes(whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :])
        try:
            assert CanaryReference.load(file) == reference  # a float's last digit may not matter
        except BadReference:
            continue


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        ("[]", "Expected `object`"),
        ('{"format": "kvfence-canaries", "version": 2}', "version 2"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "file").write_text(content)
    with pytest.raises(BadReference, match=message):
        CanaryReference.load(tmp_path / "file")


def test_bad_calls(reference):
    for paths in ([], ["warm"], "cold"):
        with pytest.raises(InvalidArgument):
            reference.check(Scripted(), paths)
    with pytest.raises(InvalidArgument):
        CanaryReference.record(Scripted(), [])


def test_another_engine_s_arrays_are_recorded_saved_and_loaded(tmp_path):
    worker = SimpleNamespace(paths=PATHS, probe=lambda canary, path: Observation(path, np.float32([-0.1, -2]), {}))
    CanaryReference.record(worker, [Canary(np.arange(16), [np.int32(1)])]).save(tmp_path / "canaries.json")
    assert CanaryReference.load(tmp_path / "canaries.json").check(worker).passed


@pytest.mark.parametrize(("limit", "canary"), [(4096, CANARIES[0]), ("4096", Canary([1], [])), (object(), CANARIES[0])])
def test_what_could_not_be_loaded_is_not_recorded(limit, canary):
    with pytest.raises(InvalidArgument, match="malformed"):
        CanaryReference.record(Scripted(limit), [canary])
