"""An engine in a real process: the child's loop, and the parent's handle on it."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any
from unittest import mock

from kvcache import Fence, HostDevice, Memory
from stress.assemble import make_engine
from stress.backend import Listener, Spec
from stress.choices import Choices, Faults
from stress.engine import PrefillEngine, Report
from stress.model import Job
from stress.mutants import variant
from transport import Network, Wiring
from transport.delivery import Delivery

if TYPE_CHECKING:
    from stress.real import HostBackend

STEP_WAIT_S = 0.001
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "stress.real", "transport.links.shm", "transport.links.tcp"])


@dataclass(frozen=True)
class LossyNetwork:
    network: Network
    faults: Faults

    def wire(self, memory: Memory, listen: bool) -> Wiring:
        wiring = self.network.wire(memory, listen)
        send = wiring.channel.send

        def lossy_send(peer: str, data: bytes) -> None:
            if not self.faults.fires("lost-message"):
                for _ in range(1 + self.faults.fires("repeated-message")):
                    send(peer, data)

        mock.patch.object(wiring.channel, "send", lossy_send).start()
        return wiring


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


def _serve(pipe: "Connection[Any, Any]", spec: Spec, network: Network, mutant: str, seed: int, rates: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faults = Faults(Choices(seed), rates)
    with ExitStack() as stack, suppress(EOFError, ConnectionError):  # the parent has gone
        stack.enter_context(variant(mutant))
        if spec.gated:
            stack.enter_context(_gate_second_write(pipe))
        engine = make_engine(spec, HostDevice(), LossyNetwork(network, faults), lambda r: pipe.send(("report", r)))
        pipe.send(("address", engine.address if isinstance(engine, PrefillEngine) else ""))
        while True:
            engine.step(STEP_WAIT_S)
            while pipe.poll():
                match pipe.recv():
                    case "submit", job, prefill:
                        engine.submit(job, prefill)
                    case "cancel", name:
                        engine.cancel(name)
                    case ("count leaks",):
                        pipe.send(("leaked", engine.model.num_leaked()))
            if faults.counts:
                pipe.send(("faults", dict(faults.counts)))
                faults.counts.clear()


class HostServer:
    def __init__(self, backend: "HostBackend", spec: Spec, listener: Listener) -> None:
        self.spec = spec
        self.pipe, theirs = _CONTEXT.Pipe()
        self._backend, self._listener = backend, listener
        self._answers: dict[str, Any] = {}
        self._outbox = ThreadPoolExecutor(1)  # a frozen child reads nothing, which must not block the parent
        arguments = (theirs, spec, backend.network, backend.mutant, backend.choose(1 << 16), backend.faults.rates)
        self._process = _CONTEXT.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()

    @property
    def address(self) -> str:
        while "address" not in self._answers:
            self.read()
        return str(self._answers["address"])

    @property
    def stalled(self) -> bool:
        return bool(self._answers.get("stalled"))

    def submit(self, job: Job, prefill: str = "") -> None:
        self._tell("submit", replace(job), prefill)  # a copy, without the cached tokens

    def cancel(self, name: str) -> None:
        self._tell("cancel", name)

    def stall(self, duration_s: float) -> None:
        self._signal(signal.SIGSTOP)
        self._backend.after(duration_s, lambda: self._signal(signal.SIGCONT))

    def resume(self) -> bool:
        return bool(self._ask("resume", "resumed"))

    def crash(self) -> None:
        self._backend.servers.remove(self)
        self._process.kill()
        self._process.join()
        self._process.close()
        self._outbox.shutdown()
        self.pipe.close()

    def num_leaked(self) -> int:
        """With real threads, the last fences stop in their own time, so it asks until nothing is left."""
        self._backend.wait(lambda: self._recount() == 0, self._backend.drain_s)
        return int(self._answers.get("leaked", 0))

    def read(self) -> None:
        try:
            kind, value = self.pipe.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError(f"{self.spec.name} died by itself; its error is above") from None
        self._answers[kind] = value
        if isinstance(value, Report):
            self._listener(value)
        elif kind == "faults":
            self._backend.faults.counts.update(value)

    def _recount(self) -> int:
        return int(self._ask("count leaks", "leaked"))

    def _ask(self, question: str, answer: str) -> Any:
        self._answers.pop(answer, None)
        self._tell(question)
        if not self._backend.wait(lambda: answer in self._answers):
            raise RuntimeError(f"{self.spec.name} does not answer")
        return self._answers[answer]

    def _tell(self, *order: object) -> None:
        if not self.pipe.closed:
            self._outbox.submit(self.pipe.send, order)

    def _signal(self, number: int) -> None:
        if not self.pipe.closed and self._process.pid is not None:
            os.kill(self._process.pid, number)
            self._answers["stalled"] = number == signal.SIGSTOP
