"""A prefill worker's write lands on pages that decode has freed after an abort, and given to another request."""

import numpy as np

from stress.backend import Backend, Spec
from stress.engine import Report
from stress.model import PAGE_SIZE, Job
from stress.order import Actor
from stress.outcome import Findings
from stress.workload import Request
from transport.machines import Receiving

STALLED, DEAD = "stalled prefill", "dead prefill"
_NUM_PAGES = 4


def _job(name: str) -> Job:
    return Job(name, name, Request(np.array([ord(name)]), _NUM_PAGES * PAGE_SIZE, _NUM_PAGES * PAGE_SIZE - 8, 1))


def run(backend: Backend, case: str) -> Findings:
    """Decode has room for one request, so B gets the pages of A as soon as they are freed."""
    reports: dict[tuple[str, str], Report] = {}

    def listen(report: Report) -> None:
        reports.setdefault((report.kind, report.name), report)

    slow = backend.server(Spec("prefill-1", "prefill", _NUM_PAGES, gated=True), listen)
    healthy = backend.server(Spec("prefill-2", "prefill", _NUM_PAGES), listen)
    decode = backend.decode_engine(Spec("decode", "decode", _NUM_PAGES), listen)
    journal, a, b = decode.model.witness.journal, _job("A"), _job("B")
    decode.paused = True
    healthy.submit(b)
    slow.submit(a)
    decode.submit(a, slow.address)
    if not backend.wait(lambda: slow.stalled):
        return Findings(hung=1, story=["prefill-1 never reached the middle of its transfer."])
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
            journal.note(Actor("prefill-2's link", "B"), "wrote", decode.requests["B"].transfer.pages)
            journal.note(Actor("prefill-1's link", "A"), "wrote", transfer.pages)
    backend.settle()
    decode.paused = False
    if case == STALLED or b_ready():
        on_time = backend.wait(lambda: ("completed", "B") in reports) and on_time
    decode.cancel("B")
    healthy.cancel("B")
    backend.settle()

    found = backend.findings()
    found.hung = int(not on_time or ("completed", "B") not in reports)
    leaks = {server.spec.name: server.num_leaked() for server in ([healthy] if case == DEAD else [healthy, slow])}
    leaks["decode"] = decode.model.num_leaked()
    found.leaked_pages = sum(leaks.values())
    if (corrupt := reports.get(("corrupt", "B"))) is not None:
        found.corrupt, found.story = 1, corrupt.story
    elif found.leaked_pages:
        found.story = [f"{count} pages of {name} never came back." for name, count in leaks.items() if count]
    return found
