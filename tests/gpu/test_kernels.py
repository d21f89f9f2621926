"""The kernels, with no GPU: NVRTC compiles them, and a C++ compiler runs their arithmetic."""

import ctypes
import sys
from importlib.metadata import files

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvcache.cuda.kernels import TILE_BYTES, kernel_source
from kvcache.native import checksum
from stress import cuda_kernels
from tests.gpu.fake_cuda import host_kernel
from tests.gpu.rig import Rig
from tests.transport.pairs import PATIENCE_S, pattern, plan_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC and the fake's memory need Linux")
POOL_BYTES = 1 << 20


def compile_with_nvrtc(source, architecture):
    """The compiler's log, and its PTX and machine code if it succeeded."""
    paths = {path.name: path.locate() for path in files("nvidia-cuda-nvrtc")}
    ctypes.CDLL(next(path for name, path in paths.items() if name.startswith("libnvrtc-builtins.so")))
    nvrtc, program = ctypes.CDLL(paths["libnvrtc.so.13"]), ctypes.c_void_p()

    def get(what):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw.rstrip(b"\0")

    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None) == 0
    try:
        nvrtc.nvrtcCompileProgram(program, 1, (ctypes.c_char_p * 1)(f"-arch={architecture}".encode()))
        return get("ProgramLog").decode(), get("PTX").decode(), get("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("source", "names", "wide"),
    [
        pytest.param(kernel_source("copy_plan"), ["copy_plan"], ["ld.global", "st.global"], id="copy_plan"),
        pytest.param(kernel_source("checksum"), ["checksum"], ["ld.global"], id="checksum"),
        pytest.param(cuda_kernels.testbed_source(), ["delay", "raise_flag", "stand_in"], [], id="testbed"),
    ],
)
def test_they_compile_without_warnings_to_16_byte_accesses(source, names, wide, architecture):
    log, ptx, cubin = compile_with_nvrtc(source, architecture)
    assert log == ""
    assert cubin.startswith(b"\x7fELF") and all(f".entry {name}(" in ptx for name in names)
    for access in wide:
        assert any(access in line and (".v4." in line or ".v2.b64" in line) for line in ptx.splitlines())


def copy_and_count(plan, max_blocks=32):
    """Check the copy, and return how many stores of each width it took."""
    kernel = host_kernel()
    stores = np.ctypeslib.as_array((ctypes.c_int64 * 17).in_dll(kernel, "stores_by_width"))
    misaligned = ctypes.c_int64.in_dll(kernel, "misaligned")
    stores[:] = misaligned.value = 0
    with Rig.fake_gpu(POOL_BYTES, max_blocks) as rig:
        rig.assert_copies(plan)
    assert misaligned.value == 0
    assert stores @ np.arange(17) == plan.num_bytes, "a byte was stored twice"
    return {width: int(count) for width, count in enumerate(stores) if count}


lengths = st.integers(0, 70) | st.builds(lambda n, off: n * TILE_BYTES + off, st.integers(1, 3), st.integers(-17, 17))


@settings(deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 100), st.integers(0, 33), lengths), max_size=40), st.integers(1, 4))
def test_any_plan_is_copied_exactly_once_with_aligned_accesses(fragments, max_blocks):
    triples, end = [], 0
    for src, gap, length in fragments:
        triples.append((src, end + gap, length))
        end += gap + length
    copy_and_count(plan_of(*reversed(triples)), max_blocks)


@pytest.mark.parametrize(
    ("fragment", "stores"),
    [
        ((0, 0, POOL_BYTES), {16: POOL_BYTES // 16}),
        ((19, 35, 13 + 160 + 5), {1: 18, 16: 10}),
        ((4, 8, 400), {4: 100}),
        ((1, 2, 400), {1: 400}),
    ],
)
def test_it_uses_the_widest_access_that_both_addresses_allow(fragment, stores):
    assert copy_and_count(plan_of(fragment), max_blocks=2) == stores


@pytest.fixture(scope="module")
def rig():
    with Rig.fake_gpu(POOL_BYTES) as rig:
        yield rig


def assert_sums(rig, fragments):
    offsets, lengths = np.array(fragments, np.int64).reshape(-1, 2).T
    misaligned, found = ctypes.c_int64.in_dll(host_kernel(), "misaligned"), []
    misaligned.value = 0
    assert rig.stream.checksum(rig.src, offsets, lengths, found).wait(PATIENCE_S)
    assert found == [checksum(pattern(POOL_BYTES), offsets, lengths)] and misaligned.value == 0


@settings(deadline=None, max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 5000), lengths | st.integers(1020, 1030)), max_size=40))
def test_any_fragments_get_the_hosts_checksum_with_aligned_accesses(rig, fragments):
    assert_sums(rig, fragments)


def test_a_checksum_larger_than_the_grid_gives_each_thread_a_longer_span(rig):
    assert_sums(rig, [(n, POOL_BYTES - 2 * n) for n in range(40)])
    assert 1 < rig.fake.grids[-1] <= 32
