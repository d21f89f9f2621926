"""What `CudaDevice` promises beyond the contract: the engine's streams, graphs, and the cost of its calls."""

import subprocess
import sys

import numpy as np
import pytest

from kvcache import CopyPlan, CudaDevice, Geometry, InvalidArgument, InvalidState, Layout, OperationFailed, Unavailable
from kvcache.cuda.staging import CHUNK_BYTES
from kvcache.fence import PolledFence
from kvcache.host import HostMemory
from kvcache.native import checksum
from tests.gpu.devices import CUDA_KINDS, Cuda, FakeCudaRig, Served, opened
from tests.gpu.fake_cuda import FakeCuda
from tests.transport.pairs import assert_exactly, pattern, plan_of

GEOMETRY = Geometry(Layout.mla(1, 1024, "uint8"), num_pages=255, page_size=16)
SIZE = GEOMETRY.num_bytes
MIB = 1 << 20


def with_memory(kind):
    with opened(kind) as rig:
        rig.pool, rig.source = rig.device.allocate(GEOMETRY), rig.device.allocate_host(GEOMETRY)
        rig.source.array[:] = pattern(SIZE)
        yield rig


@pytest.fixture(params=CUDA_KINDS)
def rig(request):
    yield from with_memory(request.param)


@pytest.fixture
def faked():
    yield from with_memory(FakeCudaRig)


def is_held_back(rig, stream):
    """Asks CUDA itself, and not the cache."""
    event = stream.record(rig.cuda.Event(disable_timing=True))
    return rig.stays_pending(PolledFence(lambda: event.done))


def test_importing_kvcache_imports_neither_torch_nor_cupy():
    check = "import sys; from kvcache import CudaDevice; sys.exit(bool({'torch', 'cupy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.parametrize("second_call", ["tensor", "wait_for_loads"])
def test_every_stream_that_takes_a_tensor_waits_for_its_load_and_no_other_does(rig, second_call):
    served, (use_a, a), (use_b, b) = Served(rig), rig.engine_stream(), rig.engine_stream()
    served.leave_on_host()
    served.cache.tensor(1, "latent")
    with rig.gated(rig.device.load):
        served.cache.acquire(served.job(1, 2, 3, 4).prompt)
        with use_a():
            served.cache.tensor(1, "latent")
        assert is_held_back(rig, a)
        b.synchronize()
        rig.cuda.Stream.null.synchronize()
        with use_b():
            served.cache.tensor(1, "latent") if second_call == "tensor" else served.cache.wait_for_loads()
        assert is_held_back(rig, b)


def test_an_array_is_ordered_on_cupys_stream_whichever_is_torchs(rig):
    served, (use_torchs, _), of_cupy = Served(rig), rig.engine_stream(), rig.cuda.Stream(non_blocking=True)
    served.leave_on_host()
    with rig.gated(rig.device.load), use_torchs():
        served.cache.acquire(served.job(1, 2, 3, 4).prompt)
        with of_cupy:
            served.cache.array(1, "latent")
        served.cache.array(1, "latent")
        assert is_held_back(rig, of_cupy) and is_held_back(rig, rig.cuda.Stream.null)


def test_a_release_on_the_schedulers_stream_covers_the_stream_of_the_forward_pass(rig):
    served, (use, forward_stream) = Served(rig), rig.engine_stream()
    seq = served.cache.acquire(served.job(1, 2).prompt)
    with use():
        served.cache.tensor(0, "latent")
    with rig.gated(rig.device.load):
        rig.device.load.record().hold_back(forward_stream)  # the engine's own work, which the cache never saw
        seq.commit()
        seq.release()
        rig.cuda.Stream.null.synchronize()
        served.cache.poll()
        assert served.cache.stats().draining == 2 and served.hits(1, 2) == (0, 0)
    served.settle()
    assert served.hits(1, 2) == (2, 0)


def test_work_queued_through_the_cache_keeps_its_order_across_a_switch(rig):
    (use_a, _), (use_b, b) = rig.engine_stream(), rig.engine_stream()
    with use_a(), rig.gated(rig.device.compute), use_b():
        rig.device.order_caller()
        assert is_held_back(rig, b)


def test_during_capture_whatever_would_be_skipped_on_replay_is_refused_and_still_owed(rig):
    served, (use, stream) = Served(rig), rig.engine_stream()
    served.leave_on_host()
    cache = served.cache
    seq = cache.acquire(served.job(1, 2, 3, 4).prompt)
    calls = [seq.commit, seq.release, seq.fence, cache.wait_for_loads, lambda: cache.launch(0, "latent", len)]
    with rig.capturing():
        for call in [*calls, lambda: cache.tensor(0, "latent"), lambda: cache.array(0, "latent")]:
            with pytest.raises(InvalidState, match="wait_for_loads"):
                call()
    assert not seq.released and len(cache._planes._loads) == len(cache.layout.planes)
    with use():
        cache.wait_for_loads()
    stream.synchronize()
    assert rig.finish(seq.fence()).succeeded


def test_polling_loading_and_writing_back_during_capture_do_not_spoil_it(rig):
    served = Served(rig)
    served.leave_on_host()
    with rig.gated(rig.device.compute):
        seq, _ = served.start(21)
        seq.commit()
        computed = seq.fence()
        seq.release()
    with rig.capturing():
        rig.finish(computed)
        served.cache.poll()
        rig.finish(rig.device.write_back.record())
        assert served.cache.acquire(served.job(1, 2, 3).prompt).cached_tokens
    served.settle()
    assert served.cache.tier.stats().cached + served.cache.tier.stats().held == 8


def test_large_fragments_and_small_ones_land_alike(rig):
    plans = [plan_of((5, 0, MIB + 1), (0, 2 * MIB, MIB)), plan_of((9, 3 * MIB, 4096), (0, 3 * MIB + 5000, 100_000))]
    assert rig.finish(rig.device.load.copy_each(plans, rig.source, rig.pool)[-1]).succeeded
    assert_exactly(rig.read(rig.pool.array), *plans)


def test_a_bad_plan_among_several_fails_alone(rig):
    plans = [plan_of((0, 0, 10)), plan_of((0, 100, 5), (0, SIZE, 1)), plan_of((0, 200, 10))]
    events = [rig.finish(event) for event in rig.device.load.copy_each(plans, rig.source, rig.pool)]
    assert [event.succeeded for event in events] == [True, False, True]
    assert_exactly(rig.read(rig.pool.array), plans[0], plans[2])


def test_memory_that_the_gpu_cannot_reach_is_refused_before_it_can_fault(rig):
    found, plan = [], plan_of((0, 0, 8))
    events = [
        rig.device.load.copy(plan, HostMemory(8), rig.pool),
        rig.device.load.checksum(HostMemory(8), *plan[1:], found),
        rig.device.load.checksum(rig.pool, *plan_of((0, SIZE, 1))[1:], found),
    ]
    assert all(isinstance(rig.finish(event).error, InvalidArgument) for event in events) and not found


def test_tables_beyond_the_room_made_at_the_start_outlive_their_kernels(rig):
    count = CHUNK_BYTES // 32 - 1
    ramp, found = np.arange(count), []
    plans = [CopyPlan(ramp + n, ramp[::-1] + n * count, np.ones(count, np.int64)) for n in range(4)]
    with rig.gated(rig.device.load):
        summed = rig.device.load.checksum(rig.source, *plans[0][1:], found)
        events = [rig.device.load.copy(plan, rig.source, rig.pool) for plan in plans[:3]]
    rig.finish(events[-1])
    assert rig.finish(rig.device.load.copy(plans[3], rig.source, rig.pool)).succeeded  # over the checksum's table
    assert summed.succeeded and found == [checksum(pattern(SIZE), *plans[0][1:])]
    assert_exactly(rig.read(rig.pool.array), *plans)


def test_planes_cost_one_upload_and_a_launch_each_on_few_blocks_unless_the_engine_takes_them(faked):
    calls = faked.fake.calls
    calls.clear()
    plan = plan_of(*[(0, n * MIB // 4, MIB // 4) for n in range(8)])
    faked.device.load.copy_each([plan] * 9, faked.source, faked.pool)
    assert (calls["memcpyAsync"], calls["launch"], calls["Event"], max(faked.fake.grids)) == (1, 9, 9, 8)
    calls.clear()
    faked.device.load.copy(plan_of((0, 0, MIB), (0, 2 * MIB, MIB)), faked.source, faked.pool)
    assert (calls["memcpyAsync"], calls["launch"]) == (1 + 2, 0)


def test_serving_neither_synchronizes_nor_allocates(faked):
    served = Served(faked)
    served.leave_on_host()
    faked.fake.calls.clear()
    for first in range(0, 60, 10):
        served.serve(1, 2, 3, first)
        served.serve(*range(first + 100, first + 104))
        served.cache.tensor(0, "latent")
    assert faked.fake.calls["wait_event"]
    assert not {"synchronize", "deviceSynchronize", "Memory", "hostRegister"} & faked.fake.calls.keys()


def test_the_room_for_tables_is_used_again(faked):
    empty = np.zeros(CHUNK_BYTES // 100, np.int64)
    faked.fake.calls.clear()
    for _ in range(20):
        faked.finish(faked.device.load.copy(CopyPlan(empty, empty, empty), faked.source, faked.pool))
    assert not faked.fake.calls["Memory"]


def test_a_query_error_leaves_pages_draining_until_a_query_succeeds(faked):
    served = Served(faked)
    seq, _ = served.start(1, 2)
    faked.fake.failing = {"query"}
    seq.release()
    faked.cuda.Stream.null.synchronize()
    served.cache.poll()
    assert served.cache.stats().draining == 2
    faked.fake.failing = set()
    served.cache.poll()
    assert served.cache.stats().draining == 0


def test_after_a_fault_no_tensor_is_given_and_no_page_comes_back_and_the_log_says_why(faked, caplog):
    served = Served(faked)
    served.leave_on_host()
    faked.fake.faulted = True
    seq = served.cache.acquire(served.job(1, 2, 3, 4).prompt)
    with pytest.raises(OperationFailed, match="could not record"):
        served.cache.tensor(0, "latent")
    seq.commit()
    seq.release()
    served.cache.poll()
    assert served.cache.stats().draining == 4
    assert caplog.text.count("cudaErrorIllegalAddress") == 2  # the load stream's and compute's
    faked.fake.faulted = False


def test_a_cache_can_release_after_its_device_has_closed(rig):
    served = Served(rig)
    seq, _ = served.start(1, 2)
    rig.device.close()
    seq.commit()
    seq.release()
    served.settle()
    assert served.cache.stats().cached == 2
    with pytest.raises(InvalidState, match="closed"):
        rig.device.compute.launch(print)


def test_what_is_wrong_or_missing_is_named():
    with FakeCuda().installed() as fake:
        for options in ({"gpu": "0"}, {"copy_blocks": 0}, {"engine_bytes": -1}):
            with pytest.raises(InvalidArgument):
                CudaDevice(**options)
        with CudaDevice() as device, pytest.raises(Unavailable, match=f"could not pin {SIZE} bytes"):
            fake.failing = {"hostRegister"}
            device.allocate_host(GEOMETRY)


@pytest.mark.gpu
def test_a_replayed_graph_reads_loaded_pages_only_after_wait_for_loads():
    import torch

    with opened(Cuda) as rig:
        served = Served(rig)
        plane, graph = served.cache.tensor(1, "latent").view(torch.int32), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            seen = plane + 0
        graph.replay()
        served.leave_on_host()
        stale = plane.clone()
        with rig.gated(rig.device.load):
            served.cache.acquire(served.job(1, 2, 3, 4).prompt)
            graph.replay()
            early = seen.cpu()
            served.cache.wait_for_loads()
            graph.replay()
            assert rig.stays_pending(rig.device.compute.record())
        assert torch.equal(early, stale.cpu()) and torch.equal(seen, plane) and not torch.equal(seen, stale)
