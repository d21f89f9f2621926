"""`CudaStream` and `CudaMemory`. Faults that a real GPU cannot be made to have run on the fake alone."""

import gc
import sys
import weakref

import numpy as np
import pytest

from kvcache import CopyPlan, Fence, InvalidArgument, InvalidState, OperationFailed, Unavailable
from kvcache.cuda.gpu import Gpu
from kvcache.cuda.memory import CudaMemory
from kvcache.cuda.stream import CudaStream
from tests.gpu.fake_cuda import FakeCuda
from tests.gpu.rig import Rig
from tests.transport.pairs import PATIENCE_S, assert_exactly, plan_of

SIZE = 100_000
PLAN = plan_of((3, 50_000, 20_000), (16, 32, 4096))


@pytest.fixture(params=["fake_gpu", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def rig(request):
    with getattr(Rig, request.param)(SIZE) as rig:
        yield rig


@pytest.fixture
def faked():
    with Rig.fake_gpu(SIZE) as rig:
        yield rig
        rig.fake.faulted = False


def test_memory_is_zeroed_and_has_a_whole_block_to_itself(rig):
    assert rig.dst.gpu == 0 and rig.read().tobytes() == bytes(SIZE)
    assert rig.device.allocation_at(rig.dst.address) == range(rig.dst.address, rig.dst.address + (2 << 20))


def test_a_copy_lands_exactly(rig):
    rig.assert_copies(PLAN)


@pytest.mark.parametrize(
    "stray", [(-1, 0, 1), (0, -1, 1), (0, 0, -1), (SIZE, 0, 1), (0, SIZE - 1, 2), (2**63 - 1, 0, 2), (1, 1, 2**63 - 1)]
)
def test_a_plan_out_of_bounds_fails_alone_and_moves_nothing(rig, stray):
    fence = rig.copy(plan_of((0, 90_000, 100), stray))
    assert fence.wait(PATIENCE_S) and isinstance(fence.error, InvalidArgument)
    rig.assert_copies(PLAN)


def test_a_plan_of_uneven_columns_fails(rig):
    fence = rig.copy(CopyPlan(np.zeros(1, np.int64), *PLAN[1:]))
    assert fence.wait(PATIENCE_S) and isinstance(fence.error, InvalidArgument)


def test_a_closed_stream_has_finished_and_takes_no_more(rig):
    fence = rig.copy(PLAN)
    rig.stream.close()
    assert fence.succeeded
    with pytest.raises(InvalidState):
        rig.copy(PLAN)


def test_a_stream_waits_for_another_streams_event_and_for_nothing_else(faked):
    with faked.fake.stalled():
        other = CudaStream(faked.device)
        other.wait(faked.copy(PLAN))
        behind = other.record()
        assert not behind.wait(0.02)
    other.close()
    assert behind.succeeded
    assert_exactly(faked.read(), PLAN)
    with pytest.raises(InvalidArgument):
        faked.stream.wait(Fence())


def test_what_a_copy_reads_outlives_it_and_no_longer(faked):
    plan = CopyPlan(*(column.copy() for column in PLAN))
    with faked.fake.stalled():
        faked.copy(plan)
        source = weakref.ref(faked.src)
        faked.src = faked.dst
        plan.length[:] = 0
        last = faked.copy(plan_of())
        gc.collect()
        assert last.pending and not faked.read().any()
    faked.stream.synchronize()  # raises if the fake found a buffer freed
    assert_exactly(faked.read(), PLAN)
    faked.copy(plan_of())
    assert source() is None


def test_a_fault_on_the_device_leaves_the_fence_pending(faked):
    with faked.fake.stalled():
        fence = faked.copy(PLAN)
        faked.fake.faulted = True
    with pytest.raises(OperationFailed, match="may not have stopped"):
        faked.stream.close()
    assert fence.pending


@pytest.mark.parametrize("call", ["memcpyAsync", "launch"])
def test_a_copy_that_cannot_start_fails_alone(faked, call):
    faked.fake.failing = {call}
    fence = faked.copy(plan_of((0, 90_000, 100)))
    assert fence.wait(PATIENCE_S) and call in str(fence.error)
    faked.fake.failing = set()
    faked.assert_copies(PLAN)


def test_a_copy_whose_event_cannot_be_recorded_stays_pending(faked):
    faked.fake.failing = {"record"}
    with faked.fake.stalled():
        fence = faked.copy(PLAN)
        gc.collect()
        assert fence.pending
        with pytest.raises(OperationFailed):
            faked.stream.wait(fence)
    faked.stream.synchronize()
    assert_exactly(faked.read(), PLAN)


def test_the_callers_device_is_left_current(faked):
    faked.fake.device = 1
    faked.assert_copies(PLAN)
    assert faked.fake.device == 1


def test_without_cupy_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(Unavailable, match=r"pip install '\.\[cuda\]'"):
        CudaMemory(1, 0)


@pytest.mark.parametrize(
    ("call", "message"), [("getDeviceCount", "driver"), ("Memory", "could not allocate"), ("compile", "NVRTC")]
)
def test_whatever_else_is_missing_is_named(call, message):
    with FakeCuda().installed() as fake, pytest.raises(Unavailable, match=message):
        fake.failing = {call}
        CudaMemory(1, 0)
        CudaStream(Gpu(0))


def test_bad_arguments_are_refused():
    with FakeCuda().installed():
        with pytest.raises(Unavailable, match="no GPU 2"):
            CudaMemory(1, 2)
        for arguments in [(0, 0), (1, -1), (1, "0")]:
            with pytest.raises(InvalidArgument):
                CudaMemory(*arguments)
