"""The GPU path against fakes of libcuda and pyverbs. These check the calls made, not what a GPU does with them."""

import ctypes
import mmap
import os
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from kvcache import Unavailable
from transport.errors import LinkError
from transport.links.rdma import gpu, verbs
from transport.links.rdma.gpu import Gpu
from transport.links.rdma.inbound import RdmaInbound
from transport.links.rdma.nic import register
from transport.links.rdma.receiving import ReceivingEnd

HEADER = next(iter(sorted(Path("/usr/local").glob("cuda*/include/cuda.h"))), None)
POOL = SimpleNamespace(address=0x7F00_0000_0000 + 512, array=SimpleNamespace(nbytes=5 << 30), gpu=1)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler to build the fake driver")
    path = tmp_path_factory.mktemp("driver") / "fake.so"
    header = ["-DWITH_HEADER", f"-I{HEADER.parent}"] if HEADER else []
    subprocess.run(
        ["cc", "-shared", "-fPIC", *header, Path(__file__).with_name("fake_driver.c"), "-o", path], check=True
    )
    return path


class Driver:
    def __init__(self, path):
        self._library = ctypes.CDLL(path)

    def __getattr__(self, name):
        return ctypes.c_longlong.in_dll(self._library, name).value

    def gpu(self, ordering=0, flush_options=1, dma_buf=1):
        attributes = (ctypes.c_longlong * 256).in_dll(self._library, "attributes")
        attributes[117], attributes[118], attributes[124] = flush_options, ordering, dma_buf
        return Gpu(1)


@pytest.fixture
def driver(library, tmp_path, monkeypatch):
    path = str(shutil.copy(library, tmp_path))  # a copy has counters of its own
    monkeypatch.setattr(gpu, "DRIVER", path)
    return Driver(path)


class VerbsError(Exception):
    pass


@pytest.fixture
def fake_verbs(monkeypatch):
    def dma_buf_region(domain, length, access, dmabuf, offset):
        fake.fd = dmabuf
        os.fstat(dmabuf)
        return region("dma-buf", length, offset)

    def region(kind, *details):
        if kind in fake.refused:
            raise VerbsError(f"{kind} was refused")
        return kind, *details

    fake = SimpleNamespace(refused=(), PyverbsError=VerbsError, IBV_ACCESS_LOCAL_WRITE=1, IBV_ACCESS_REMOTE_WRITE=2)
    fake.DmaBufMR, fake.MR = dma_buf_region, lambda domain, length, access, address: region("plain", length, address)
    monkeypatch.setattr(verbs, "load", lambda: fake)
    return fake


@pytest.mark.skipif(HEADER is None, reason="needs the CUDA toolkit's cuda.h")
def test_the_constants_are_those_of_the_header():
    theirs = dict(re.findall(r"^\s+(CU_\w+)\s*=\s*(\w+)(?:<<0)?[,\s]", HEADER.read_text(), re.MULTILINE))
    ours = {name: value for name, value in vars(gpu).items() if name.startswith("CU_")}
    assert ours and ours == {name: int(theirs[name], 0) for name in ours}


@pytest.mark.parametrize(("ordering", "flushes"), [(0, 1), (100, 0), (200, 0)])
def test_only_a_gpu_that_does_not_order_writes_is_flushed(driver, ordering, flushes):
    device = driver.gpu(ordering)
    device.flush()
    assert (driver.flushes, driver.pushed, driver.retained) == (flushes, 0, 1)
    device.close()
    assert driver.retained == 0


def test_a_gpu_that_can_neither_order_nor_flush_is_refused(driver):
    with pytest.raises(Unavailable, match="neither order nor flush"):
        driver.gpu(flush_options=2)
    assert driver.retained == 0


def test_a_missing_driver_or_gpu_is_explained(driver, monkeypatch, tmp_path):
    with pytest.raises(Unavailable, match="cuDeviceGet failed with CUDA error 101"):
        Gpu(2)
    monkeypatch.setattr(gpu, "DRIVER", str(tmp_path / "missing.so"))
    with pytest.raises(Unavailable, match="NVIDIA driver"):
        Gpu(0)


def test_a_dma_buf_covers_whole_pages_and_is_addressed_by_offset(driver, fake_verbs):
    assert register(None, POOL, driver.gpu()) == (("dma-buf", 5 << 30, 512), 512)
    assert (driver.exported_address, driver.exported_size) == (POOL.address - 512, (5 << 30) + mmap.PAGESIZE)
    with pytest.raises(OSError, match="Bad file"):
        os.fstat(fake_verbs.fd)


@pytest.mark.parametrize(("dma_buf", "refused"), [(0, ()), (1, ("dma-buf",))], ids=["by-the-gpu", "by-the-nic"])
def test_peermem_is_used_where_dma_buf_is_refused(driver, fake_verbs, dma_buf, refused):
    fake_verbs.refused = refused
    assert register(None, POOL, driver.gpu(dma_buf=dma_buf)) == (("plain", 5 << 30, POOL.address), POOL.address)


def test_a_pool_that_cannot_be_registered_says_how_to_fix_it(driver, fake_verbs):
    fake_verbs.refused = "dma-buf", "plain"
    with pytest.raises(Unavailable, match=r"dma-buf was refused.*nvidia-peermem"):
        register(None, POOL, driver.gpu())
    with pytest.raises(Unavailable, match="ulimit -l"):
        register(None, POOL, None)


def test_an_acknowledged_grant_is_not_let_go_if_the_flush_fails():
    gpu = mock.Mock(**{"flush.side_effect": LinkError("cannot flush")})
    inbound = RdmaInbound(lambda: ReceivingEnd(mock.Mock(), [], gpu))
    window = inbound.open(tuple)
    with pytest.raises(LinkError, match="stay held"):
        window.close()
    assert not inbound.lanes
