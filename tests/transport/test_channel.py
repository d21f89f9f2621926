"""One contract over the simulated and ZeroMQ channels, and the secret. Everything here stays on loopback."""

import time
from contextlib import ExitStack, closing

import pytest
import zmq

from kvcache import InvalidArgument, Unavailable
from stress.choices import Choices
from stress.sim import Node, SimChannel, World
from tests.transport.cluster import prompt
from transport import Network, TimedOut, channel
from transport.channel import ZmqChannel
from transport.messages import Hello

SECRET, WRONG = "the right secret, and long", "the wrong secret, and long"


class SimNet:
    def __init__(self):
        self.world = World(Choices(0))

    def listen(self, address="listener"):
        return SimChannel(Node(self.world, address))

    def dialler(self):
        return self.listen(f"dialler {self.world.serial()}")

    def tick(self):
        self.world.run(0.01)


class ZmqNet(ExitStack):
    def __init__(self, secret=None):
        super().__init__()
        self.secret = secret

    def listen(self, address=":0"):
        return self.enter_context(closing(ZmqChannel(port=int(address.partition(":")[2]), secret=self.secret)))

    def dialler(self):
        return self.enter_context(closing(ZmqChannel(secret=self.secret)))

    def tick(self):
        time.sleep(0.002)


@pytest.fixture(params=["sim", "zmq", "zmq-with-secret"])
def net(request):
    with ZmqNet(SECRET if "secret" in request.param else None) as real:
        yield SimNet() if request.param == "sim" else real


def collect(net, end, count, each_time=lambda: None):
    found, deadline = [], time.monotonic() + 20
    while len(found) < count:
        assert time.monotonic() < deadline
        each_time()
        net.tick()
        found += end.receive()
    return found


def round_trip(net, dialler, listener):
    """Sends again until it is answered, as the protocol does."""

    def ask_and_echo():
        dialler.send(listener.address, b"ping")
        for peer, data in listener.receive():
            listener.send(peer, data)

    assert set(collect(net, dialler, 1, ask_and_echo)) == {(listener.address, b"ping")}


def test_messages_arrive_whole_and_answers_find_their_peer(net):
    listener, diallers = net.listen(), [net.dialler(), net.dialler()]
    assert listener.receive() == []
    payloads = [[b"", b"a", bytes(range(256)) * 4096], [b"b", b"\0\0"]]
    for dialler, own in zip(diallers, payloads, strict=True):
        dialler.check_peer(listener.address)
        for data in own:
            dialler.send(listener.address, data)
    for peer, data in collect(net, listener, 5):
        listener.send(peer, data)
    for dialler, own in zip(diallers, payloads, strict=True):
        assert sorted(collect(net, dialler, len(own))) == sorted((listener.address, data) for data in own)


def test_a_forgotten_listener_is_dialled_again(net):
    listener, dialler = net.listen(), net.dialler()
    for _ in range(2):
        dialler.forget(listener.address)
        round_trip(net, dialler, listener)


def test_a_listener_can_restart(net):
    listener, dialler = net.listen(), net.dialler()
    round_trip(net, dialler, listener)
    listener.close()
    net.tick()
    dialler.forget("nobody")
    round_trip(net, dialler, net.listen(listener.address))


def test_sending_to_a_peer_that_is_gone_or_deaf_never_blocks(net, monkeypatch):
    monkeypatch.setattr(channel, "MAX_QUEUED_MESSAGES", 4)
    listener, gone, dialler = net.listen(), net.dialler(), net.dialler()
    gone.send(listener.address, b"ping")
    ((name, _),) = collect(net, listener, 1)
    gone.close()
    for _ in range(100):
        listener.send(name, b"ping")
        dialler.send(listener.address, b"ping")
    round_trip(net, dialler, listener)


@pytest.mark.parametrize("towards", ["listener", "dialler"])
def test_an_oversize_message_is_dropped_and_the_peers_reconnect(monkeypatch, towards):
    monkeypatch.setattr(channel, "MAX_MESSAGE_BYTES", 1000)
    with ZmqNet() as net:
        listener, dialler = net.listen(), net.dialler()
        dialler.send(listener.address, b"ping")
        ((name, _),) = collect(net, listener, 1)
        if towards == "listener":
            dialler.send(listener.address, bytes(1001))
        else:
            listener.send(name, bytes(1001))
        round_trip(net, dialler, listener)


def test_a_dialler_recovers_from_a_listener_that_had_no_secret():
    with ZmqNet() as open_net, ZmqNet(SECRET) as net:
        listener, dialler = open_net.listen(), net.dialler()
        with listener._listener.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            dialler.send(listener.address, b"ping")
            assert monitor.poll(20_000)
        assert listener.receive() == []
        listener.close()
        round_trip(net, dialler, net.listen(listener.address))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"host": "192.0.2.1"}, "need a shared secret"),
        ({"host": "2001:db8::1"}, "need a shared secret"),
        ({"host": "0.0.0.0"}, "the address at which peers reach"),
        ({"host": "localhost"}, "not an IP address"),
        ({"secret": "short"}, "at least 16 bytes"),
        ({"port": 65536}, "port must be"),
    ],
)
def test_bad_settings_are_refused_before_any_socket_exists(monkeypatch, options, words):
    monkeypatch.delattr(zmq, "Context")
    with pytest.raises(InvalidArgument, match=words):
        Network(**options).wire(None, listen=True)


@pytest.mark.parametrize(
    "address", ["", "127.0.0.1", "127.0.0.1:0", "127.0.0.1:080", "::1:80", "[127.0.0.1]:80", "name:80", "192.0.2.1:80"]
)
def test_addresses_that_a_loopback_worker_may_not_dial(address):
    with ZmqNet() as net, pytest.raises(InvalidArgument):
        net.dialler().check_peer(address)


def test_a_port_in_use_is_a_clear_error():
    with ZmqNet() as net, pytest.raises(Unavailable, match=r"cannot listen on 127\.0\.0\.1"):
        net.listen(net.listen().address)


def test_workers_with_the_same_secret_transfer(real):
    network = Network(secret=SECRET)
    real.transfer(real.prefill(network=network), real.decode(network=network), prompt(1))
    assert SECRET not in repr(network)


@pytest.mark.parametrize(("ours", "theirs"), [(SECRET, WRONG), (SECRET, None), (None, SECRET)])
def test_without_the_secret_neither_side_hears_anything(real, monkeypatch, ours, theirs):
    """So a decode worker's hello, which has its pool's addresses and keys, reaches no such listener."""
    heard, receive = [], ZmqChannel.receive
    monkeypatch.setattr(ZmqChannel, "receive", lambda *args: heard.extend(receive(*args)) or [])
    prefill, decode = real.prefill(network=Network(secret=ours)), real.decode(network=Network(secret=theirs))
    with prefill.tap.channel._listener.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        request = decode.receive("r", prompt(1), prefill, timeout_s=0.2)
        real.until(lambda: request.error and monitor.poll(0))
    assert decode.tap.of(Hello)
    assert heard == []
    assert isinstance(request.error, TimedOut)
    assert "same secret" in str(request.error)


def test_the_listeners_public_key_alone_admits_nobody():
    with ZmqNet(SECRET) as net, zmq.Context() as context, context.socket(zmq.DEALER) as client:
        listener, heard = net.listen(), []
        client.linger = 0
        client.curve_serverkey = channel._key_pair(SECRET.encode())[0]
        client.curve_publickey, client.curve_secretkey = zmq.curve_keypair()
        with listener._listener.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as monitor:
            client.connect(f"tcp://{listener.address}")
            client.send(b"let me in")
            while not (heard or monitor.poll(0)):
                heard += listener.receive(0.01)
        assert heard + listener.receive() == []
        round_trip(net, net.dialler(), listener)
