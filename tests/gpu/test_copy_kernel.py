"""The copy kernel, with no GPU: NVRTC compiles it, and a C++ compiler runs its arithmetic."""

import ctypes
import sys
from importlib.metadata import files

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvcache.cuda.stream import TILE_BYTES, kernel_source
from tests.gpu.fake_cuda import host_kernel
from tests.gpu.rig import Rig
from tests.transport.pairs import plan_of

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

    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"copy_plan.cu", 0, None, None) == 0
    try:
        nvrtc.nvrtcCompileProgram(program, 1, (ctypes.c_char_p * 1)(f"-arch={architecture}".encode()))
        return get("ProgramLog").decode(), get("PTX").decode(), get("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_it_compiles_without_warnings_to_16_byte_accesses(architecture):
    log, ptx, cubin = compile_with_nvrtc(kernel_source(), architecture)
    assert log == ""
    assert cubin.startswith(b"\x7fELF") and ".entry copy_plan(" in ptx
    for access in ("ld.global", "st.global"):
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
