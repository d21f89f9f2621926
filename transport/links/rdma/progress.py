"""The link's thread. It posts, polls and destroys, so that the cache's thread waits for none of them.

pyverbs holds the GIL while it waits for a completion event, and older releases hide the descriptor that
could be waited on instead. So the thread polls while work is outstanding, less often the longer nothing
happens, and sleeps until woken when there is none.
"""

import logging
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from queue import Empty, SimpleQueue

log = logging.getLogger("kvfence")

_MIN_PAUSE_S, _MAX_PAUSE_S = 10e-6, 1e-3


class Step(Enum):
    MOVED = auto()
    WAITING = auto()
    DONE = auto()


Job = Callable[[], Step]


class Progress:
    def __init__(self) -> None:
        self._woken: SimpleQueue[Job | None] = SimpleQueue()
        self._thread = threading.Thread(target=_run, args=(self._woken,), name="kvfence-rdma", daemon=True)
        self._thread.start()
        self._stop = weakref.finalize(self, self._woken.put, None)

    def wake(self, job: Job) -> None:
        """Call `job` at least once more, and until it is done. Equal jobs are one job."""
        self._woken.put(job)

    def close(self) -> None:
        """Give every job one last step, and end the thread."""
        self._stop()
        self._thread.join()


def _run(woken: SimpleQueue[Job | None]) -> None:
    jobs: dict[Job | None, None] = {}  # an ordered set, in which None is the request to stop
    pause_s = 0.0
    while None not in jobs:
        with suppress(Empty):
            jobs[woken.get(timeout=pause_s if jobs else None)] = None
            pause_s = 0.0
            while True:
                jobs[woken.get_nowait()] = None
        pause_s = 0.0 if _step(jobs) else min(max(pause_s * 1.5, _MIN_PAUSE_S), _MAX_PAUSE_S)


def _step(jobs: dict[Job | None, None]) -> bool:
    moved = False
    for job in filter(None, list(jobs)):
        try:
            step = job()
        except Exception:
            log.exception("a job of the rdma link failed, and its fences stay pending")
            step = Step.DONE
        moved |= step is Step.MOVED
        if step is Step.DONE:
            del jobs[job]
    return moved
