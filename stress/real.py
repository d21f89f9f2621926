"""The host back end: real processes, threads and links. It has the content checker, but no order checker."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from multiprocessing.connection import wait
from unittest import mock

from kvcache import Fence, HostDevice
from kvcache.host import HostMemory
from stress.assemble import make_engine, make_model
from stress.backend import Hook, Listener, Spec
from stress.choices import Choices, Faults
from stress.engine import DecodeEngine, Report
from stress.model import Model
from stress.outcome import Findings
from stress.processes import STEP_WAIT_S, HostServer
from transport import Network
from transport.timers import Timers

_PATIENCE_S = 120.0


class HostBackend:
    drain_s = 5.0  # how long an idle engine gets before its missing pages count as leaked

    def __init__(
        self, choices: Choices, network: Network, mutant: str, fault_rates: Mapping[str, float] | None = None
    ) -> None:
        assert network.links is not None
        link = network.open_link(network.links[0], HostMemory(1))  # a missing link is an error here, not in a child
        self.revocable = link.revocable
        link.close()
        self.network, self.mutant = network, mutant
        self.faults = Faults(choices, fault_rates or {})
        self.servers: list[HostServer] = []
        self._choices = choices
        self._engines: list[DecodeEngine] = []
        self._hook: Hook = lambda server, name: None
        self._timers = Timers(time.monotonic)
        self._resources = ExitStack()

    def choose(self, num_options: int) -> int:
        return self._choices.choose(num_options)

    def server(self, spec: Spec, listener: Listener) -> HostServer:
        def listen(report: Report) -> None:
            listener(report)
            if report.kind == "hits":  # it has just begun to compute and send
                self._hook(server, report.name)

        self.servers.append(server := HostServer(self, spec, listen))
        return server

    def decode_engine(self, spec: Spec, listener: Listener) -> DecodeEngine:
        engine = make_engine(spec, self._resources.enter_context(HostDevice()), self.network, listener)
        assert isinstance(engine, DecodeEngine)
        self._resources.enter_context(engine.worker)
        self._engines.append(engine)
        return engine

    def model(self, spec: Spec) -> Model:
        return make_model(spec, self._resources.enter_context(HostDevice()))

    def hold_back_loads(self, model: Model) -> Callable[[], object]:
        """The load stream waits at a gate until the compute stream waits for it, or has finished without."""
        assert model.cache.pool is not None
        device, gate = model.cache.pool.device, threading.Event()
        stream_wait = device.compute.wait

        def open_and_wait(event: Fence) -> None:
            device.compute.launch(gate.set)
            stream_wait(event)

        device.load.launch(gate.wait)
        self._resources.callback(gate.set)
        self._resources.enter_context(mock.patch.object(device.compute, "wait", open_and_wait))
        return lambda: device.compute.launch(gate.set)

    def on_mid_write(self, hook: Hook) -> None:
        self._hook = hook

    def after(self, delay_s: float, task: Callable[[], object]) -> None:
        self._timers.after(delay_s, task)

    def wait(self, condition: Callable[[], object], patience_s: float = _PATIENCE_S) -> bool:
        deadline = time.monotonic() + patience_s
        while not condition():
            if time.monotonic() > deadline:
                return False
            servers = {server.pipe: server for server in self.servers}
            ready = wait(servers, STEP_WAIT_S)
            for pipe, server in servers.items():
                if pipe in ready and not pipe.closed:
                    server.read()
            for engine in self._engines:
                engine.step()
            self._timers.run_due()
        return True

    def settle(self) -> None:
        self.wait(lambda: self._timers.next_due() == float("inf"))

    def findings(self) -> Findings:
        return Findings()

    def close(self) -> None:
        for server in list(self.servers):
            server.crash()
        self._resources.close()
