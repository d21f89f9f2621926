"""A kernel reads pages that are still loading from host memory."""

import numpy as np

from stress.backend import Backend, Spec
from stress.model import PAGE_SIZE, Forward, Job
from stress.outcome import Findings
from stress.workload import Request

SLOW_LOAD = "slow load"
_NUM_PAGES = 5


def run(backend: Backend, case: str) -> Findings:
    """A is written back to the host, B takes all its device pages, and C, which extends A, loads it again."""
    model = backend.model(Spec("prefill", "prefill", _NUM_PAGES, num_host_pages=2 * _NUM_PAGES))
    cache, found = model.cache, Findings()
    for name, blocks in (("A", [1, 2, 3, 4]), ("B", [5, 6, 7, 8, 9]), ("C", [1, 2, 3, 4, 10])):
        job = Job(name, name, Request(np.array(blocks), PAGE_SIZE, len(blocks) * PAGE_SIZE, 0))
        if name == "C":
            if cache.match(job.prompt).hits != {"device": 0, "host": 4 * PAGE_SIZE}:
                raise RuntimeError("the scenario did not lead to a load from the host tier")
            forward_queued = backend.hold_back_loads(model)
        seq = cache.acquire(job.prompt)
        model.acquired(job, seq)
        forward = Forward(model, job, seq, seq.cached_tokens, len(seq))
        forward.launch()
        if name == "C":
            forward_queued()
        seq.commit()
        seq.release()
        found.hung += not backend.wait(lambda: cache.stats().draining == 0)
    found.add(backend.findings())
    found.leaked_pages = model.num_leaked()
    if forward.story is not None:
        found.corrupt, found.story = 1, forward.story()
    return found
