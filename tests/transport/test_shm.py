"""What the shm link promises beyond the contract."""

import gc
import os
import stat
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvcache import Unavailable
from kvcache.host import HostMemory
from kvcache.linux import memfd_create
from tests.transport.pairs import Session, ShmPair, assert_exactly, plan_of
from tests.transport.remote import Child
from transport.errors import LinkError
from transport.links import shm
from transport.links.local import MemoryName, PeerMemory
from transport.links.shm import ShmLink
from transport.links.wire import pack, unpack

PLAN = plan_of((5, 1000, 30_000))


@pytest.fixture
def pair():
    child = Child()
    try:
        with closing(ShmPair(lambda: child)) as pair:
            yield pair
    finally:
        child.kill()


@pytest.fixture
def end():
    with closing(ShmPair.make_end(far=False)) as end:
        yield end


def held_here(name):
    """This process's descriptors and mappings of that memory."""
    targets = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    return [line for line in targets + Path("/proc/self/maps").read_text().splitlines() if name in line]


def test_a_pool_of_another_device_is_refused():
    with pytest.raises(Unavailable, match="host device"):
        ShmLink(SimpleNamespace(gpu=0))


def test_pools_and_beacons_are_private_to_their_user_and_have_no_path(end):
    outbound = end.link.connect(end.link.describe())
    for description in (end.link.describe(), outbound.description):
        found = os.fstat(unpack(description, MemoryName).fd)
        assert (stat.S_IMODE(found.st_mode), found.st_uid, found.st_nlink) == (0o600, os.geteuid(), 0)


def test_nothing_is_left_of_a_killed_peer_once_its_session_is_dropped(pair):
    description = pair.far.link.describe()
    name = unpack(description, MemoryName).name
    outbound = pair.near.link.connect(description)
    assert held_here(name) and not outbound.broken
    pair.kill()
    assert outbound.broken
    outbound.close()
    del outbound
    pair.near.link.stream.record().wait()
    gc.collect()
    assert not held_here(name)
    assert not list(Path("/dev/shm").glob(f"*{name}*"))
    with pytest.raises(LinkError):
        pair.near.link.connect(description)


@pytest.mark.parametrize("kind", ["file", "file-named-like-the-pool", "pipe", "other-memfd", "other-pool", "closed"])
def test_a_description_that_names_another_file_is_refused(end, tmp_path, kind):
    name, other = end.memory.name, HostMemory(64)
    os.mkfifo(tmp_path / "pipe")
    openers = {
        "file-named-like-the-pool": lambda: os.open(tmp_path / f"memfd:{name} (deleted)", os.O_RDWR | os.O_CREAT),
        "other-memfd": lambda: memfd_create("other"),
        "other-pool": lambda: os.dup(other.fd),
    }
    fd = openers.get(kind, lambda: os.open(tmp_path / kind, os.O_RDWR | os.O_CREAT))()
    os.write(fd, b"not a pool")
    if kind == "closed":
        os.close(fd)
    try:
        for claimed in (name, "other"):
            for call in (end.link.connect, end.link.accept):
                with pytest.raises(LinkError):
                    call(pack(MemoryName(os.getpid(), fd, claimed)))
    finally:
        if kind != "closed":
            os.close(fd)


@pytest.mark.parametrize("pid", [0, -1, 2**31 - 1, 2**63 - 1])
def test_an_impossible_process_is_refused(end, pid):
    with pytest.raises(LinkError):
        PeerMemory(pack(MemoryName(pid, end.memory.fd, end.memory.name)))


def test_a_pool_does_not_pass_for_a_beacon(end):
    with pytest.raises(LinkError, match="not a beacon"):
        end.link.accept(end.link.describe())


@pytest.mark.parametrize("small", [True, False])
def test_only_a_small_write_is_copied_by_its_caller(pair, monkeypatch, small):
    monkeypatch.setattr(shm, "MAX_DIRECT_BYTES", PLAN.num_bytes - (not small))
    pair.near.store_pattern()
    pair.far.store(0)
    idle = pair.near.link.stream.record()
    write = Session(pair.near, pair.far).grant(PLAN)[1].write(PLAN)
    assert (pair.near.link.stream.record() is idle and write.succeeded) == small
    pair.until(lambda: write.succeeded)
    assert_exactly(pair.far.read(), PLAN)


def test_a_caller_does_not_copy_a_large_transfer_that_comes_in_small_writes(pair, monkeypatch):
    monkeypatch.setattr(shm, "MAX_DIRECT_BYTES", 2 * PLAN.num_bytes)
    session, stream = Session(pair.near, pair.far), pair.near.link.stream
    for _ in range(2):
        writer, by_caller = session.grant(PLAN)[1], []
        for _ in range(4):
            idle = stream.record()
            assert writer.write(PLAN).wait(60)
            by_caller.append(stream.record() is idle)
        assert by_caller == [True, True, False, False]


def test_the_beacon_waits_for_queued_writes(pair):
    pair.near.store_pattern()
    pair.far.store(0)
    session, gate = Session(pair.near, pair.far), threading.Event()
    window, writer = session.grant(PLAN)
    revoked = window.revoke()
    pair.near.link.stream.launch(gate.wait)
    try:
        write = writer.write(PLAN)
        session.outbound.close()
        assert write.pending and revoked.pending
    finally:
        gate.set()
    pair.until(lambda: revoked.succeeded)
    assert_exactly(pair.far.read(), PLAN)


def test_an_exit_is_proof_before_the_process_is_reaped(pair):
    revoked = Session(pair.far, pair.near).window(PLAN).revoke()
    pair.child.process.kill()
    pair.until(lambda: revoked.succeeded)
    assert pair.child.process.returncode is None
    pair.kill()
