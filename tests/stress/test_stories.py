"""A story says only what was observed."""

import numpy as np
import pytest

from stress.journal import Journal
from stress.order import Actor
from stress.scenarios import pd_abort
from stress.setting import Setting

PLANE = "layer 0 latent"
GIVEN_TO_A, GIVEN_TO_B = (("worker", name, "allocated") for name in "AB")
FREED, LOAD = ("worker", None, "freed"), ("worker", "B", "queued a load")
LATE_WRITE, LOADED = ("link", "A", "wrote"), ("load stream", "B", "wrote")


@pytest.mark.parametrize(
    ("events", "last_line"),
    [
        ([GIVEN_TO_A, FREED, GIVEN_TO_B, LATE_WRITE], "must stop before worker frees page 1"),
        ([GIVEN_TO_B, LOAD], "the load of page 1"),
        ([GIVEN_TO_A, FREED, GIVEN_TO_B], "not observed"),  # as on real links, which do not report their writes
        ([GIVEN_TO_B, LOAD, LOADED], "not observed"),
        ([GIVEN_TO_B, LATE_WRITE], "not observed"),  # no page was freed
        ([LOADED, LATE_WRITE], "not observed"),  # the allocation is older than the journal
        ([], "not observed"),
    ],
)
def test_a_missing_ordering_is_named_only_on_evidence(events, last_line):
    journal = Journal()
    for name, request, verb in events:
        journal.note(Actor(name, request), verb, np.array([1]), PLANE if verb == "wrote" else None)
    assert last_line in journal.storyteller(Actor("kernel", "B"), 1, PLANE)()[-1]


def test_a_leak_is_told_of_the_worker_that_has_it(monkeypatch):
    monkeypatch.setattr("stress.sim.backend.SimServer.num_leaked", lambda server: server.spec.gated * 3)
    with Setting().open("fenced", seed=0) as backend:
        found = pd_abort.run(backend, pd_abort.STALLED)
    assert found.leaked_pages == 3 and found.story == ["3 pages of prefill-1 never came back."]
