"""Where a worker is on the real network, and which links it uses."""

import secrets
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from kvcache import InvalidArgument, Memory, Unavailable
from transport.channel import ZmqChannel
from transport.endpoint import Wiring, log
from transport.link import Link

LINK_NAMES = ("shm", "rdma", "cuda-ipc", "tcp")  # best first


@dataclass(frozen=True)
class Network:
    """By default: loopback, any free port, and every link that this machine and pool can use."""

    host: str = "127.0.0.1"  # the IP address at which peers reach this machine
    port: int = 0  # where a prefill worker listens
    secret: bytes | str | None = field(default=None, repr=False)  # required off loopback
    links: Sequence[str] | None = None  # best first; naming one that is missing is an error
    rdma_devices: Sequence[str] | None = None

    def wire(self, memory: Memory, listen: bool) -> Wiring:
        names = LINK_NAMES if self.links is None else self.links
        if not (isinstance(names, list | tuple) and names and all(name in LINK_NAMES for name in names)):
            raise InvalidArgument(f"links must be a list of some of {', '.join(LINK_NAMES)}, not {names!r}")
        with ExitStack() as on_error:
            channel = ZmqChannel(self.host, self.port if listen else None, self.secret)
            on_error.callback(channel.close)
            links, missing = [], []
            for name in dict.fromkeys(names):
                try:
                    links.append(self._usable_link(name, memory, receives=not listen))
                    on_error.callback(links[-1].close)
                except Unavailable as error:
                    missing.append(str(error) if f"{name} link" in str(error) else f"no {name} link: {error}")
            if not links or (missing and self.links is not None):
                raise Unavailable("; ".join(missing))
            on_error.pop_all()
        log.info("links: %s", "; ".join([link.name for link in links] + missing))
        return Wiring(channel, links, time.monotonic, secrets.token_hex(16), channel.bell.ring)

    def _usable_link(self, name: str, memory: Memory, receives: bool) -> Link:
        link = self.open_link(name, memory)
        try:
            if receives:
                link.describe()  # a pool that a link can send from may still be one that it cannot export
        except BaseException:
            link.close()
            raise
        return link

    def open_link(self, name: str, memory: Memory) -> Link:
        match name:
            case "shm":
                from transport.links.shm import ShmLink

                return ShmLink(memory)
            case "rdma":
                from transport.links.rdma import RdmaLink

                return RdmaLink(memory, self.rdma_devices)
            case "cuda-ipc":
                from transport.links.cuda_ipc import CudaIpcLink

                return CudaIpcLink(memory)
            case _:
                from transport.links.tcp import TcpLink

                return TcpLink(memory, self.host)
