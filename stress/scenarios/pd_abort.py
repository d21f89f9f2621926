"""A prefill worker's write lands on pages that decode has freed after an abort, and given to another request."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import cast
from unittest import mock

import numpy as np

from stress import Finding, Kind, Mutant, scenario
from stress.backend import Backend, Spec
from stress.check.journal import WROTE
from stress.engine import Report
from stress.model import PAGE_SIZE, Job
from stress.workload import Request
from transport import machines
from transport.link import Window
from transport.machines import Action, Event, Receiving
from transport.receipt import Receipt

POSTMORTEM = "https://z.ai/blog/scaling-pain"
STALLED, DEAD = "stalled prefill", "dead prefill"
_NUM_PAGES = 4


def abandon(receipt: Receipt) -> None:
    """End a grant with no proof. Its window stays open: on some links, closing it would revoke it."""
    receipt.state, receipt._window = Receiving.STOPPED, cast(Window, SimpleNamespace(close=lambda: None))
    receipt.stop()


@contextmanager
def free_without_proof(state: Receiving, event: Event, *first: Action) -> Iterator[None]:
    row = {(state, event): (Receiving.STOPPED, [*first, "abandon"])}
    with mock.patch.dict(machines.RECEIVING, row), mock.patch.object(Receipt, "abandon", abandon, create=True):
        yield


FREE_ON_ABORT = Mutant(
    "free-on-abort",
    "Decode frees the pages as it aborts (the reported bug).",
    lambda: free_without_proof(Receiving.GRANTED, Event.CANCEL, Action.SEND_ABORT),
)
FREE_ON_TIMER = Mutant(
    "free-on-timer",
    "Decode frees the pages on an acknowledgement, or when a timer runs out.",
    lambda: free_without_proof(Receiving.ABORTING, Event.DEADLINE),
)
ACK_ONLY = Mutant(
    "ack-only",
    "Decode frees the pages only on an acknowledgement, and never revokes (the published fix).",
    lambda: mock.patch.object(Receipt, "revoke", lambda receipt: None),
    Kind.LEAK,
)


def _job(name: str) -> Job:
    return Job(name, name, Request(np.array([ord(name)]), _NUM_PAGES * PAGE_SIZE, _NUM_PAGES * PAGE_SIZE - 8, 1))


@scenario(
    name="pd-abort",
    mutants=(FREE_ON_ABORT, FREE_ON_TIMER, ACK_ONLY),
    cases=(STALLED, DEAD),
    report=POSTMORTEM,
    real=True,
)
def pd_abort(backend: Backend, case: str) -> None:
    """Prefill's write lands on pages that decode has freed after an abort.

    Decode has room for one request, so B gets the pages of A as soon as they are freed.
    """
    reports: dict[tuple[str, str], Report] = {}

    def listen(report: Report) -> None:
        reports.setdefault((report.kind, report.name), report)

    slow = backend.server(Spec("prefill-1", "prefill", _NUM_PAGES, gated=True), listen)
    healthy = backend.server(Spec("prefill-2", "prefill", _NUM_PAGES), listen)
    decode = backend.decode_engine(Spec("decode", "decode", _NUM_PAGES), listen)
    found, witness, a, b = backend.found, decode.model.witness, _job("A"), _job("B")
    decode.paused = True
    healthy.submit(b)
    slow.submit(a)
    decode.submit(a, slow.address)
    if not backend.wait(lambda: slow.stalled):
        found.report(Finding(Kind.HANG, "prefill-1 never reached the middle of its transfer."))
        return
    transfer = decode.requests["A"].transfer
    if case == DEAD:
        slow.crash()
    decode.cancel("A")
    decode.submit(b, healthy.address)

    def b_ready() -> bool:
        return "B" in decode.requests and decode.requests["B"].ready

    def only_prefill_can_help() -> bool:
        past_deadline = any(r.state in (Receiving.REVOKING, Receiving.SEVERING) for r in transfer.receipts)
        can_end = decode.worker.stats().revocations and (backend.revocable or case == DEAD)
        return past_deadline and not can_end

    on_time = backend.wait(lambda: b_ready() or only_prefill_can_help())
    if case == STALLED:
        if backend.revocable and decode.worker.stats().revocations and not slow.stalled:
            on_time = False  # the pages came back only once the stall had ended
        filled = b_ready()
        if slow.resume() and filled:  # real links do not report their accesses, so note the two that were seen
            witness.note(witness.observer.actor("prefill-2's link", "B"), WROTE, decode.requests["B"].transfer.pages)
            witness.note(witness.observer.actor("prefill-1's link", "A"), WROTE, transfer.pages)
    backend.settle()
    decode.paused = False
    if case == STALLED or b_ready():
        on_time = backend.wait(lambda: ("completed", "B") in reports) and on_time
    decode.cancel("B")
    healthy.cancel("B")
    backend.settle()

    if not on_time or ("completed", "B") not in reports:
        found.report(Finding(Kind.HANG, "The pages of A did not come back in time for B."))
    for server in [healthy] if case == DEAD else [healthy, slow]:
        found.add(server.leaks())
    found.add(decode.model.leaks())
    if (corrupt := reports.get(("corrupt", "B"))) is not None and corrupt.finding is not None:
        found.report(corrupt.finding)
