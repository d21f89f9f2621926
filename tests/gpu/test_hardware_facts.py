"""What kvfence takes to be true of CUDA itself. No fake can check these. Exportable memory is in test_torch_pools."""

import pytest

from kvcache.cuda.memory import CudaMemory, Exported, ImportedMemory, export
from kvcache.fence import PolledFence
from stress.cuda_kernels import Delay
from tests.gpu.devices import Cuda, opened
from tests.gpu.engine_pools import exported_pool, queue_slow_writes
from tests.transport.pairs import plan_of
from tests.transport.remote import Child

pytestmark = pytest.mark.gpu
NUM_WRITES, INTERVAL_S = 60, 0.05


@pytest.fixture
def rig():
    with opened(Cuda) as rig:
        yield rig


@pytest.fixture
def child():
    child = Child()
    yield child
    child.kill()


def end_of(rig, stream):
    event = stream.record(rig.cuda.Event(disable_timing=True))
    return PolledFence(lambda: event.done)


def test_an_event_that_was_never_recorded_is_done_and_holds_nothing_back(rig):
    event, stream = rig.cuda.Event(disable_timing=True), rig.cuda.Stream(non_blocking=True)
    stream.wait_event(event)
    assert event.done and rig.stops(end_of(rig, stream))


def test_recording_again_changes_queries_but_not_the_waits_already_queued(rig):
    event = rig.cuda.Event(disable_timing=True)
    waiter, idle = (rig.cuda.Stream(non_blocking=True) for _ in range(2))
    with rig.gated(rig.device.load):
        rig.device.load.launch(event.record)
        waiter.wait_event(event)
        assert not event.done
        idle.record(event).synchronize()
        assert event.done and rig.stays_pending(behind := end_of(rig, waiter))
    assert rig.stops(behind)


def test_destroying_an_event_does_not_cancel_a_wait_for_it(rig):
    event, waiter = rig.cuda.Event(disable_timing=True), rig.cuda.Stream(non_blocking=True)
    with rig.gated(rig.device.load):
        rig.device.load.launch(event.record)
        waiter.wait_event(event)
        del event
        assert rig.stays_pending(behind := end_of(rig, waiter))
    assert rig.stops(behind)


def test_a_capturing_stream_cannot_wait_for_work_outside_the_capture(rig):
    stream = rig.cuda.Stream(non_blocking=True)
    with rig.gated(rig.device.load):
        outside = rig.device.load.record()
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="StreamCapture"):
            try:
                outside.hold_back(stream)
            finally:
                stream.end_capture()


def test_a_process_cannot_open_its_own_handle(rig):
    memory = CudaMemory(64, 0)
    exported = export(rig.device.gpu, memory)
    with pytest.raises(RuntimeError):
        ImportedMemory(rig.device.gpu, exported)


def test_a_write_to_a_dead_exporters_memory_neither_faults_nor_tells_of_the_death(rig, child):
    mapped = ImportedMemory(rig.device.gpu, Exported(child.run(exported_pool, 64).handle, 0, 64))
    child.kill()
    assert rig.finish(rig.device.load.copy(plan_of((0, 0, 64)), CudaMemory(64, 0), mapped)).succeeded
    mapped.close()


def start_slow_writes(rig, child):
    """Returns once the first has landed, with a function that counts those that have."""
    memory = CudaMemory(NUM_WRITES, 0)
    child.run(queue_slow_writes, export(rig.device.gpu, memory), INTERVAL_S)

    def num_landed():
        return int(memory.array.get().sum())

    rig.finish(PolledFence(num_landed))
    return num_landed


def test_no_write_of_a_killed_process_lands_after_it_has_exited(rig, child):
    """The cuda-ipc link frees pages on this proof, unless the sender may be a client of MPS."""
    if rig.device.gpu.may_use_mps:
        pytest.skip("under MPS the link does not take an exit as proof")
    num_landed = start_slow_writes(rig, child)
    assert num_landed() < NUM_WRITES, "nothing was left in the queue"
    child.kill()
    at_exit = num_landed()
    rig.finish(rig.device.load.launch(Delay(rig.device.gpu, 2 * NUM_WRITES * INTERVAL_S)))
    assert num_landed() == at_exit


def test_the_writes_of_a_stopped_process_go_on_landing(rig, child):
    num_landed = start_slow_writes(rig, child)
    child.freeze()
    assert num_landed() < NUM_WRITES, "nothing was left in the queue"
    assert rig.stops(PolledFence(lambda: num_landed() == NUM_WRITES))
