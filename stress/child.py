"""An engine in a child process, which takes orders from a pipe and reports through it."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

from hicache import DiskTier
from kvcache import Device, Fence, KVFenceError
from stress.assemble import make_engine, make_model
from stress.backend import STALL_S, Spec
from stress.check.findings import Findings
from stress.choices import Choices, Faults
from stress.engine import PrefillEngine, Report
from stress.faulty import FaultyStore, LossyNetwork
from stress.model import PAGE_BYTES
from stress.sanitizer import Sanitizer
from stress.scenarios import variant
from transport import Network
from transport.delivery import Delivery

STEP_WAIT_S = 0.001
_CONTEXT = multiprocessing.get_context("forkserver")
# A worker imports the command again. Typer is loaded once, but not `stress.cli`, which may be run as `__main__`.
_CONTEXT.set_forkserver_preload(["typer", "stress.real", "transport.links.shm", "transport.links.tcp"])


@dataclass(frozen=True)
class Launch:
    spec: Spec
    make_device: Callable[[], Device]
    network: Network
    mutant: str
    seed: int
    fault_rates: dict[str, float]
    sanitize: bool = False


class Child:
    def __init__(self, launch: Launch, folder: Path | None) -> None:
        """`folder` is for its disk tier, if it has one."""
        self.pipe, theirs = _CONTEXT.Pipe()
        self._outbox = ThreadPoolExecutor(1)  # a frozen child reads nothing, which must not block the parent
        self._process = _CONTEXT.Process(target=_serve, args=(theirs, launch, folder), daemon=True)
        started = self._outbox.submit(self._start)  # on that thread, no signal's handler can cut it short
        try:
            started.result()
        except BaseException:
            if started.exception() is None:  # interrupted, and nobody else knows of this child
                self.kill()
            raise
        finally:
            theirs.close()

    def send(self, order: tuple[Any, ...]) -> None:
        if order[0] == "signal" and self._process.pid is not None:
            os.kill(self._process.pid, order[1])
        else:
            self._outbox.submit(self.pipe.send, order)

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        self._process.close()
        self._outbox.shutdown()
        self.pipe.close()

    def _start(self) -> None:
        """Ctrl-C goes to the whole process group, and is the parent's to handle. Children inherit this mask."""
        resource_tracker.ensure_running()  # first, since starting it clears the mask
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        self._process.start()


def _gate_second_write(pipe: "Connection[Any, Any]") -> Any:
    """Stall the whole scheduler with one write landed and the next about to be posted."""
    post = Delivery._post
    fences: list[Fence] = []

    def gated_post(delivery: Delivery, start: Callable[[], Fence]) -> None:
        def gated_start() -> Fence:
            if len(fences) == 1:
                fences[0].wait()
                pipe.send(("stalled", True))
                while pipe.recv() != ("resume",):
                    pass
            fences.append(start())
            if len(fences) == 2:
                fences[1].wait()
                pipe.send(("resumed", fences[1].succeeded))
            return fences[-1]

        post(delivery, gated_start)

    return mock.patch.object(Delivery, "_post", gated_post)


def _stall_before_writes(engine: PrefillEngine, faults: Faults, pipe: "Connection[Any, Any]") -> Any:
    """Now and then, stall between deciding on a write and posting it. A signal from outside rarely falls there."""
    post = Delivery._post

    def stalling_post(delivery: Delivery, start: Callable[[], Fence]) -> None:
        if delivery.running and delivery.offer is not None and faults.fires("stall-before-write"):
            pipe.send(("report", Report("stalling", engine.name_of(delivery.offer))))
            time.sleep(STALL_S)
        post(delivery, start)

    return mock.patch.object(Delivery, "_post", stalling_post)


def _race_teller(sanitizer: Sanitizer | None, pipe: "Connection[Any, Any]") -> Callable[[], None]:
    """Races go to the parent as they are found, since this process may be killed at any time."""
    num_told = 0

    def tell() -> None:
        nonlocal num_told
        if sanitizer is not None and sanitizer.num_races > num_told:
            found = sanitizer.found()
            pipe.send(("races", Findings(races=found.races - num_told, first=found.first)))
            num_told = found.races

    return tell


def _serve(pipe: "Connection[Any, Any]", launch: Launch, folder: Path | None) -> None:
    spec, faults = launch.spec, Faults(Choices(launch.seed), launch.fault_rates)
    told = faults.counts.copy()
    sanitizer = Sanitizer(spec.name, log_first=False) if launch.sanitize else None
    tell_races = _race_teller(sanitizer, pipe)
    with ExitStack() as stack, suppress(EOFError, ConnectionError):  # the parent has gone
        stack.enter_context(variant(launch.mutant))
        if spec.gated:
            stack.enter_context(_gate_second_write(pipe))
        disk = FaultyStore(DiskTier(folder, spec.num_disk_pages * PAGE_BYTES), faults) if folder else None
        try:
            model = make_model(spec, launch.make_device(), disk, sanitizer=sanitizer)
            engine = make_engine(spec, model, LossyNetwork(launch.network, faults), lambda r: pipe.send(("report", r)))
        except KVFenceError as error:
            pipe.send(("cannot start", str(error)))
            return
        if isinstance(engine, PrefillEngine):
            stack.enter_context(_stall_before_writes(engine, faults, pipe))
        pipe.send(("address", engine.address if isinstance(engine, PrefillEngine) else ""))
        while True:
            engine.step(STEP_WAIT_S)
            tell_races()
            while pipe.poll():
                match pipe.recv():
                    case "submit", job, prefill:
                        engine.submit(job, prefill)
                    case "cancel", name:
                        engine.cancel(name)
                    case ("stop faults",):
                        faults.rates.clear()
                    case ("count leaks",):
                        leaked = engine.model.leaks()
                        tell_races()  # first, since the parent reads no further than the answer
                        pipe.send(("leaked", leaked))
            if (fired := faults.counts.copy()) != told:  # a copy, since I/O threads count too
                pipe.send(("faults", fired - told))
                told = fired
