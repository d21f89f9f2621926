"""The CUDA IPC link's own logic, against a FAKE of CUDA. The contract suite and tests/gpu run it on a GPU."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from kvcache import InvalidState, OperationFailed, Unavailable
from kvcache.host import HostMemory
from tests.transport.pairs import FakeCudaIpcPair, Session, assert_exactly, plan_of
from tests.transport.remote import Child
from transport.errors import LinkError
from transport.links.cuda_ipc import CudaIpcLink, IpcReceiver
from transport.links.wire import pack, unpack

PLAN = plan_of((5, 1000, 30_000))


@pytest.fixture
def pair():
    child = Child()
    try:
        with closing(FakeCudaIpcPair(lambda: child)) as pair:
            pair.near.store_pattern()
            yield pair
    finally:
        child.kill()


def link_over(end, array, address):
    with end.fake.installed():
        return CudaIpcLink(SimpleNamespace(array=array, address=address, gpu=0))


def test_a_host_pool_is_refused():
    with pytest.raises(Unavailable, match="on a GPU"):
        CudaIpcLink(HostMemory(64))


def test_a_pool_inside_a_larger_allocation_is_written_at_its_offset_and_within_its_size(pair):
    memory = pair.near.memory
    pair.near.store(0)
    with closing(link_over(pair.near, memory.array[4096:50_000], memory.address + 4096)) as link:
        _, writer = Session(pair.far, SimpleNamespace(link=link)).grant(PLAN)
        inside, outside = writer.write(PLAN), writer.write(plan_of((0, 50_000 - 4096, 1)))
        pair.until(lambda: outside.stopped)
    assert inside.succeeded and outside.failed
    assert_exactly(pair.near.read(), plan_of((5, 5096, 30_000)))


def test_a_pool_that_cannot_be_exported_gets_a_clear_error_and_can_still_send(pair):
    array = pair.near.fake.unexportable(64)
    with closing(link_over(pair.near, array, array.ptr)) as link:
        with pytest.raises(Unavailable, match="expandable_segments"):
            link.describe()
        _, writer = Session(SimpleNamespace(link=link), pair.far).grant(plan := plan_of((0, 0, 64)))
        writer.write(plan)
    assert (pair.far.read()[:64] == array).all()


def test_a_pool_of_several_allocations_cannot_be_exported(pair):
    memory = pair.near.memory
    with (
        closing(link_over(pair.near, memory.array, memory.address + 1)) as link,
        pytest.raises(Unavailable, match="several allocations"),
    ):
        link.describe()


def test_the_same_process_is_refused(pair):
    with pytest.raises(LinkError, match="same process"):
        pair.near.link.connect(pair.near.link.describe())


def test_a_receiver_that_is_not_a_process_of_this_machine_is_refused(pair):
    description = pair.far.link.describe()
    pair.kill()
    with pytest.raises(LinkError, match="machine"):
        pair.near.link.connect(description)


@pytest.mark.parametrize(
    "change",
    [
        {"handle": b"short"},
        {"handle": bytes(64)},
        {"offset": -1},
        {"offset": 1},
        {"num_bytes": 0},
        {"num_bytes": 2**63},
    ],
    ids=str,
)
def test_an_unusable_pool_is_refused_and_leaves_nothing_mapped(pair, change):
    receiver = unpack(pair.far.link.describe(), IpcReceiver)
    with pytest.raises(LinkError, match="cannot map"):
        pair.near.link.connect(pack(IpcReceiver(receiver.beacon, receiver.pool._replace(**change))))
    assert not pair.near.fake.imports


def test_the_beacon_and_the_unmapping_wait_for_queued_copies(pair):
    pair.far.store(0)
    session, fake = Session(pair.near, pair.far), pair.near.fake
    window, writer = session.grant(PLAN)
    revoked = window.revoke()
    with fake.stalled():
        write = writer.write(PLAN)
        session.outbound.close()
        assert not pair.near.link.closer.record().wait(0.05)
        assert write.pending and revoked.pending and fake.imports
    pair.until(lambda: revoked.succeeded)
    assert write.succeeded and not fake.imports
    assert_exactly(pair.far.read(), PLAN)


def test_a_fault_on_the_senders_gpu_is_no_proof(pair):
    session = Session(pair.near, pair.far)
    window, writer = session.grant(PLAN)
    pair.near.fake.faulted = True
    write = writer.write(PLAN)
    with pytest.raises(OperationFailed):
        pair.near.close()
    assert write.pending and window.revoke().pending


@pytest.mark.parametrize("setting", [("mps", 1), ("failing", {"deviceGetAttribute"})], ids=["mps", "old-driver"])
def test_under_mps_the_beacon_is_proof_and_exit_is_not(pair, setting):
    pair.child.run(setattr, pair.far.fake, *setting)
    closed, abandoned = Session(pair.far, pair.near), Session(pair.far, pair.near)
    closed.outbound.close()
    pair.until(lambda: closed.window(PLAN).revoke().succeeded)
    pair.kill()
    assert abandoned.inbound.broken and abandoned.window(PLAN).revoke().pending


def test_a_closed_link_connects_no_more(pair):
    pair.near.close()
    with pytest.raises(InvalidState):
        pair.near.link.connect(pair.far.link.describe())
