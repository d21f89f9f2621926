"""The shared tier on a real master. test_shared_mooncake.py runs these in a network namespace."""

import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

from hicache.shared import SharedTier
from hicache.shared.client import Mooncake
from hicache.shared.tier import key_prefix
from hicache.store import StoreError
from tests.hicache.namespaces import ROOT, python
from tests.hicache.store_contract import ThreadedStoreContract
from tests.hicache.stores import OWNER, PAGE_BYTES, User, chain, key, until

HOST, PORT, OTHER_PORT = "127.0.0.1", 50051, 50052
SEGMENT_BYTES = 16 << 20
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
A, B = chain("a", 6), chain("b", 6)


def only_loopback():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


@pytest.fixture(scope="module", autouse=True)
def namespace():
    if os.getpid() != 1 or not only_loopback():
        pytest.skip("Mooncake may run only in new namespaces whose one interface is lo")
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    yield
    with pytest.raises(ChildProcessError):  # as the first process, this one would have adopted any that was left
        os.waitpid(-1, os.WNOHANG)


def eventually(call):
    """The result of the first call that the store is there for."""

    def attempt():
        with suppress(StoreError):
            return [call()]
        return None

    return until(attempt)[0]


def mooncake(port, segment_bytes=0):
    return Mooncake((HOST, port), HOST, segment_bytes, "tcp", "")


def tier(port=PORT, segment_bytes=0, timeout_s=30, **options):
    return SharedTier(f"{HOST}:{port}", host=HOST, segment_bytes=segment_bytes, timeout_s=timeout_s, **options)


@contextmanager
def running_master(port):
    program = Path(find_spec("mooncake").origin).with_name("mooncake_master")
    options = [f"--rpc_address={HOST}", f"--rpc_port={port}", f"--metrics_host={HOST}", f"--metrics_port={port + 100}"]
    with subprocess.Popen([program, *options]) as process:
        try:
            eventually(lambda: mooncake(port).probe(30))
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def lender(namespace):
    """A master, and a plain Mooncake client that lends it memory."""
    with running_master(PORT), closing(mooncake(PORT).require().MooncakeDistributedStore()) as client:
        assert client.setup(HOST, "P2PHANDSHAKE", 4 * SEGMENT_BYTES, 1 << 20, "tcp", "", f"{HOST}:{PORT}") == 0
        yield client


@pytest.fixture
def cluster(lender):
    lender.remove_all(True)
    return lender


class TestContract(ThreadedStoreContract):
    @pytest.fixture
    def new_store(self, cluster):
        self.client = cluster
        return tier

    def damage(self, store, page_key):
        name = f"{key_prefix(OWNER, PAGE_BYTES)}page/{page_key.hex()}"
        value = self.client.get(name)
        assert self.client.remove(name, True) == self.client.put(name, bytes([value[0] ^ 1]) + value[1:]) == 0


def test_two_clients_share_pages_and_salts_but_not_with_another_model(cluster):
    with User(tier()) as one, User(tier()) as two, User(tier(), "another") as other, ThreadPoolExecutor(2) as threads:
        assert [one.write(A[:4]), two.read(A), two.write(A), one.read(A)] == [4, (4, "absent"), 2, (6, None)]
        assert other.read(A) == (0, "absent")
        for name in chain("salt", 30):
            (salt,) = set(threads.map(lambda user, name=name: user.store.salt(name, create=True), [one, two]))
            one.store.drop_salt(name)  # both have just read it, and so hold leases
            assert two.store.salt(name, create=False) is None
            assert two.store.salt(name, create=True) != salt


def test_large_pages_and_a_full_store(cluster):
    size = 17 << 20  # above the largest slice that Mooncake moves at once
    with User(tier(), page_bytes=size, num_pages=4) as user:
        assert (user.write(A[:2]), user.read(A[:2])) == (2, (2, None))
        with pytest.raises(StoreError, match="full"):
            user.write(B[:4])
        assert user.store.num_spent_buffers == 0


def test_a_master_that_is_absent_at_open_then_killed_restarted_and_frozen():
    user = User(tier(OTHER_PORT, SEGMENT_BYTES, timeout_s=1))
    calls = [
        lambda: user.read(A),
        lambda: user.write(A),
        lambda: user.store.salt(key(0), create=True),
        lambda: user.store.drop_salt(key(0)),
    ]

    def assert_out():
        for call in calls:
            with pytest.raises(StoreError):
                call()

    with user:
        assert_out()
        with running_master(OTHER_PORT):
            eventually(lambda: user.write(A))
            assert eventually(lambda: user.read(A)) == (6, None)
            salt = eventually(calls[2])
        assert_out()
        with running_master(OTHER_PORT) as master:
            assert eventually(lambda: user.read(A)) == (0, "absent")
            assert eventually(calls[2]) != salt
            eventually(lambda: user.write(A))

            master.send_signal(signal.SIGSTOP)
            os.waitpid(master.pid, os.WUNTRACED)
            with pytest.raises(StoreError, match="no answer"):
                user.store.drop_salt(key(0))
            assert_out()
            master.send_signal(signal.SIGCONT)
            assert eventually(lambda: user.read(A)) == (6, None)
            user.store.close()


def test_pages_in_a_frozen_peers_memory_cost_one_buffer_and_arrive_late_in_it():
    command = python("tests.hicache.mooncake_cases")
    with (
        running_master(OTHER_PORT),
        subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer,
    ):
        try:
            assert peer.stdout.readline() == b"written\n"
            with User(tier(OTHER_PORT, timeout_s=1)) as user:
                assert eventually(lambda: user.read(A)) == (6, None)
                spent = user.store.num_spent_buffers
                peer.send_signal(signal.SIGSTOP)
                os.waitpid(peer.pid, os.WUNTRACED)
                with pytest.raises(StoreError, match="no answer"):
                    user.read(A, first=20)
                assert user.store.num_spent_buffers == spent + 1
                peer.send_signal(signal.SIGCONT)
                assert eventually(lambda: user.read(B)) == (6, None)
            assert not user.rows[20:].any()
        finally:
            peer.kill()


if __name__ == "__main__" and os.getppid() == 1 and only_loopback():
    with User(tier(OTHER_PORT, SEGMENT_BYTES)) as peer_user:
        peer_user.write(A + B)
        print("written", flush=True)
        sys.stdin.read()
