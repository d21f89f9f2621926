"""The C library, against NumPy's executor and a CRC written from its definition."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvcache import CopyPlan, InvalidArgument, Unavailable, native
from kvcache.host import HostDevice
from kvcache.plan import execute as execute_in_numpy

SOURCES = Path(__file__).parents[2] / "native"
SOURCE = np.random.default_rng(0).integers(0, 256, 12 << 20, np.uint8)
SOURCE.flags.writeable = False
INT64_MAX = np.iinfo(np.int64).max


def ints(*values):
    return np.array(values, np.int64)


@pytest.fixture(scope="class")
def restored_library():
    with pytest.MonkeyPatch.context() as patch:
        yield patch
    native.require.cache_clear()


@pytest.fixture(scope="class", params=["installed", "portable"])
def each_build(request, restored_library, tmp_path_factory):
    """The portable build is what a processor gets that has no streaming stores or CRC instruction."""
    if request.param == "portable":
        path = tmp_path_factory.mktemp("native") / "portable.so"
        flags = ["-DKVF_PORTABLE", "-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-pthread"]
        subprocess.run(["cc", *flags, *SOURCES.glob("*.c"), "-o", path], check=True)
        restored_library.setattr(native, "LIBRARY", path)
        native.require.cache_clear()


@st.composite
def plans(draw, max_bytes):
    """Fragments of any length and alignment, empty ones included, with gaps between their destinations."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    total = draw(st.integers(0, max_bytes) | st.just(max_bytes))
    count = draw(st.sampled_from([1, 2, 7, 100, 2000]))
    length = np.diff(np.sort(rng.integers(0, total + 1, count)), prepend=0)
    length[-1] += total - length.sum()
    dst = (length + rng.integers(0, 70, count)).cumsum() - length
    order = rng.permutation(count)
    return CopyPlan(rng.integers(0, len(SOURCE) - length + 1)[order], dst[order], length[order])


def gathered(plan):
    return np.concatenate([SOURCE[a : a + n] for a, n in zip(plan.src, plan.length, strict=True)])


def crc_of(data):
    return native.checksum(data, ints(0), ints(len(data)))


def crc_by_definition(data):
    crc = 0xFFFFFFFF
    for byte in data.tolist():
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


@pytest.mark.usefixtures("each_build")
class TestEachBuild:
    @pytest.mark.parametrize("max_bytes", [20_000, 9 << 20], ids=["one-thread", "threads-and-streaming"])
    def test_a_copy_equals_numpys(self, max_bytes):
        @settings(max_examples=40, deadline=None)
        @given(plans(max_bytes))
        def check(plan):
            ours, expected = np.zeros((2, (plan.dst + plan.length).max() + 70), np.uint8)
            native.execute(plan, SOURCE, ours)
            if plan.num_bytes:
                execute_in_numpy(plan, SOURCE, expected)
            assert np.array_equal(ours, expected)

        check()

    @pytest.mark.parametrize(
        ("data", "crc"),
        [  # the usual check value, and the examples of RFC 3720, B.4
            (b"", 0),
            (b"123456789", 0xE3069283),
            (bytes(32), 0x8A9136AA),
            (b"\xff" * 32, 0x62A8AB43),
            (bytes(range(32)), 0x46DD794E),
            (bytes(range(31, -1, -1)), 0x113FDB5C),
        ],
    )
    def test_known_checksums(self, data, crc):
        assert crc_of(np.frombuffer(data, np.uint8)) == crc

    def test_a_checksum_is_that_of_the_joined_bytes(self):
        @settings(max_examples=40, deadline=None)
        @given(plans(5000))
        def check(plan):
            assert native.checksum(SOURCE, plan.src, plan.length) == crc_by_definition(gathered(plan))

        check()

    def test_a_threaded_checksum_is_right_however_it_is_split(self):
        @settings(max_examples=15, deadline=None)
        @given(plans(9 << 20))
        def check(plan):
            crc = native.checksum(SOURCE, plan.src, plan.length)
            # Any message followed by its own CRC32C has this one, which tests a long CRC without a slow reference.
            trailer = np.frombuffer(crc.to_bytes(4, "little"), np.uint8)
            assert crc_of(np.concatenate((gathered(plan), trailer))) == 0x48674BC7

        check()


@pytest.mark.parametrize(
    ("offset", "length"), [(-1, 1), (0, -1), (93, 8), (101, 0), (INT64_MAX, 2), (2, INT64_MAX), (-INT64_MAX, 8)]
)
def test_a_fragment_out_of_bounds_is_refused_before_any_byte_moves(offset, length):
    src, dst = np.ones(100, np.uint8), np.zeros(100, np.uint8)
    bad, good, lengths = ints(0, offset), ints(0, 8), ints(8, length)
    for plan in (CopyPlan(bad, good, lengths), CopyPlan(good, bad, lengths)):
        with pytest.raises(InvalidArgument, match="outside"):
            native.execute(plan, src, dst)
    with pytest.raises(InvalidArgument, match="outside"):
        native.checksum(src, bad, lengths)
    assert not dst.any()


@pytest.mark.parametrize(
    ("plan", "dst"),
    [
        (CopyPlan(ints(0), ints(0), ints(1, 1)), np.zeros(8, np.uint8)),
        (CopyPlan(ints(0), np.zeros(1), ints(1)), np.zeros(8, np.uint8)),
        (CopyPlan(ints(0), ints(0), ints(1)), np.zeros(8, np.uint8)[::-1]),
        (CopyPlan(ints(0), ints(0), ints(1)), np.zeros(8, np.float32)),
        (CopyPlan(ints(0), ints(0), ints(1)), np.frombuffer(bytes(8), np.uint8)),
    ],
    ids=["ragged", "float-offsets", "strided", "not-bytes", "read-only"],
)
def test_arrays_that_c_would_misread_are_refused(plan, dst):
    with pytest.raises(InvalidArgument):
        native.execute(plan, SOURCE, dst)


@pytest.mark.parametrize("count", [0, 3, 3000])
def test_columns_may_be_strided_or_narrow(count):
    offsets, dst = np.arange(2 * count)[::2], np.zeros(count, np.uint8)
    native.execute(CopyPlan(offsets, np.arange(count, dtype=np.int32), np.broadcast_to(1, count)), SOURCE, dst)
    assert np.array_equal(dst, SOURCE[offsets])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_copy_with_threads():
    plan = CopyPlan(ints(0), ints(0), ints(len(SOURCE)))
    native.execute(plan, SOURCE, np.zeros_like(SOURCE))
    dst = np.zeros_like(SOURCE)
    if (pid := os.fork()) == 0:
        try:
            native.execute(plan, SOURCE, dst)
        finally:
            os._exit(0 if np.array_equal(dst, SOURCE) else 1)
    assert os.waitpid(pid, 0)[1] == 0


def test_the_library_is_not_loaded_by_an_import():
    code = "import kvcache.host, transport.links.tcp; assert 'libkvfence' not in open('/proc/self/maps').read()"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=SOURCES.parent)


def test_a_host_device_without_the_library_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setattr(native, "LIBRARY", tmp_path / "missing.so")
    native.require.cache_clear()
    with pytest.raises(Unavailable, match="Install a C compiler"):
        HostDevice()
