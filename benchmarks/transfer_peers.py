"""NIXL's and Mooncake's ends for transfer.py. They run in an environment of their own, scripts/envs/transfer.sh."""

import os
import socket

import numpy as np
from transfer_ends import HOST, End


def has_only_loopback():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


class Nixl(End):
    """The whole pool's descriptors are prepared once, and a transfer picks among them, as in vLLM's connector.

    Both ends know each other's pages beforehand. They poll without yielding, which is how UCX makes progress.
    """

    def __init__(self, work, sender, exchange, transports, operation):
        os.environ.update(UCX_TLS=transports, UCX_NET_DEVICES="lo", NIXL_LOG_LEVEL="ERROR")
        self._operation, self._initiates = operation, sender == (operation == "WRITE")
        super().__init__(work, sender, exchange)

    def open(self, exchange):
        from nixl._api import nixl_agent, nixl_agent_config

        name, base = "sender" if self.sender else "receiver", self.pool.ctypes.data
        self._agent = agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=False))
        agent.register_memory([(base, self.pool.nbytes, 0, "")], "DRAM")
        metadata, their_base = exchange((agent.get_agent_metadata(), base))
        peer = agent.add_remote_agent(metadata)
        self._ours, self._theirs = self._describe("NIXL_INIT_AGENT", base), self._describe(peer, their_base)

    def prepare(self, num_pages):
        self._rows = [self.work.rows(side, num_pages).astype(np.int32) for side in (self.sender, not self.sender)]

    def send(self):
        agent = self._agent
        if not self._initiates:
            while not agent.get_new_notifs():
                pass
            return
        ours, theirs = self._rows
        self._handle = agent.make_prepped_xfer(self._operation, self._ours, ours, self._theirs, theirs, b"landed")
        state = agent.transfer(self._handle)
        while state == "PROC":
            state = agent.check_xfer_state(self._handle)
        if state != "DONE":
            raise RuntimeError(f"NIXL's transfer ended as {state}")

    receive = send

    def reset(self):
        if self._initiates:
            self._agent.release_xfer_handle(self._handle)

    def _describe(self, agent_name, base):
        size = self.work.fragment_bytes
        addresses = np.arange(base, base + self.work.pool_bytes, size, dtype=np.uint64)
        descriptors = np.stack([addresses, np.full_like(addresses, size), np.zeros_like(addresses)], axis=1)
        return self._agent.prep_xfer_dlist(agent_name, descriptors, "DRAM")


class Mooncake(End):
    """The sender knows the receiver's pages beforehand, and its clock stops when its last call returns."""

    is_told = False
    FRAGMENTS_PER_CALL = 8192

    def open(self, exchange):
        if not has_only_loopback():
            raise RuntimeError("Mooncake listens on every interface, so it runs only where lo is the only one")
        os.environ.update(
            MC_FORCE_TCP="1",
            MC_TCP_BIND_ADDRESS=HOST,
            MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER="65535",  # its default is below a call's fragments
            MC_LOG_LEVEL="ERROR",
        )
        from mooncake.engine import TransferEngine

        self._engine = engine = TransferEngine()
        _check(engine.initialize(HOST, "P2PHANDSHAKE", "tcp", ""))
        _check(engine.register_memory(self.pool.ctypes.data, self.pool.nbytes))
        self._peer, self._their_base = exchange((f"{HOST}:{engine.get_rpc_port()}", self.pool.ctypes.data))

    def prepare(self, num_pages):
        size, step = self.work.fragment_bytes, self.FRAGMENTS_PER_CALL
        sources = self.pool.ctypes.data + self.work.rows(True, num_pages) * size
        destinations = self._their_base + self.work.rows(False, num_pages) * size
        table = np.stack([sources, destinations, np.full_like(sources, size)])
        self._calls = [table[:, n : n + step].tolist() for n in range(0, len(sources), step)]

    def send(self):
        for columns in self._calls:
            _check(self._engine.batch_transfer_sync_write(self._peer, *columns))

    def receive(self):
        pass


def _check(status):
    if status:
        raise RuntimeError(f"Mooncake returned {status}")
