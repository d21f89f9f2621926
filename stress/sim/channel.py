"""A simulated control channel, which loses, repeats, delays and reorders messages."""

from stress.order import Clock
from stress.sim.world import Node

_LATENCY_S = 200e-6
_DELAY_S = 1.0


class SimChannel:
    """Its address is the node's name, so a restarted node gets what was sent to the one before it."""

    def __init__(self, node: Node) -> None:
        self.address = node.name
        self._node = node
        self._inbox: list[tuple[str, bytes, Clock]] = []
        node.world.channels[self.address] = self

    def check_peer(self, peer: str) -> None:
        pass

    def send(self, peer: str, data: bytes) -> None:
        world = self._node.world
        message = (self.address, data, self._node.known)

        def deliver() -> None:
            if (channel := world.channels.get(peer)) is not None:
                channel._inbox.append(message)
                channel._node.wake()

        if not world.faults.fires("lost-message"):
            world.at(world.jittered(_DELAY_S if world.faults.fires("late-message") else _LATENCY_S), deliver)
            if world.faults.fires("repeated-message"):
                world.at(world.jittered(_DELAY_S), deliver)

    def receive(self, wait_s: float = 0) -> list[tuple[str, bytes]]:
        inbox, self._inbox = self._inbox, []
        for _, _, known in inbox:
            self._node.observe(known)
        return [(peer, data) for peer, data, _ in inbox]

    def forget(self, peer: str) -> None:
        pass

    def close(self) -> None:
        self._node.world.channels.pop(self.address, None)
