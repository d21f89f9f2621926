"""CUDA IPC into an engine's own tensor. These need a GPU, and torch built for CUDA."""

from contextlib import closing

import pytest

from kvcache import Unavailable
from tests.gpu.engine_pools import torch_pool
from tests.transport.pairs import PATIENCE_S, CudaIpcPair, Session, assert_exactly, plan_of
from tests.transport.remote import Child

pytestmark = pytest.mark.gpu


@pytest.fixture
def child():
    child = Child()
    yield child
    child.kill()


def test_a_pool_inside_a_larger_tensor_is_written_at_its_offset(child):
    receiver = child.run(torch_pool, "", 4096, CudaIpcPair.num_bytes - 8192)
    with closing(CudaIpcPair.make_end(far=False)) as sender:
        sender.store_pattern()
        plan = plan_of((7, 0, 100_000))
        fence = Session(sender, receiver).grant(plan)[1].write(plan)
        assert fence.wait(PATIENCE_S) and fence.succeeded
    assert_exactly(receiver.read(), plan_of((7, 4096, 100_000)))


def test_expandable_segments_get_a_clear_error(child):
    receiver = child.run(torch_pool, "expandable_segments:True", 0, 1 << 20)
    with pytest.raises(Unavailable, match="expandable_segments"):
        receiver.link.describe()
