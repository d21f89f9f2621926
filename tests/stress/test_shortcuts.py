"""The checkers' quick paths give the answers of the plain ones."""

import random

import numpy as np
import pytest

from kvcache import Geometry, HostDevice, InvalidArgument, KVCache, Layout
from stress import Sanitizer
from stress.check.shadowed import locate
from stress.model import Job
from stress.sanitizer.pool import RealPool
from stress.sanitizer.tracker import Tracker
from stress.workload import Request

LAYOUT = Layout.mla(num_layers=2, latent_dim=4, dtype="uint8", indexer_dim=2)


@pytest.mark.parametrize("page_first", [False, True])
def test_ranges_touch_the_pages_and_planes_of_their_bytes(page_first):
    geometry, rng = Geometry(LAYOUT, 7, 16, page_first), random.Random(0)  # its planes have no padding
    pool, ways = RealPool(Tracker("engine", 10, False), "pool", geometry), set()
    for _ in range(1000):
        offsets = np.array([rng.randrange(geometry.num_bytes) for _ in range(rng.randint(1, 3))])
        lengths = np.array([rng.choice([0, 1, 8, 32, 100, 600]) for _ in offsets])
        touched = pool.touched(offsets, lengths)
        if not lengths.any() or (offsets + lengths).max() > geometry.num_bytes:
            assert touched is None
            continue
        expected = [
            cell
            for start, length in zip(offsets, lengths, strict=True)
            for cell in zip(*locate(geometry, np.arange(start, start + length)), strict=True)
        ]
        ways.add(type(touched.planes))
        for found in ((touched.planes, touched.pages), locate(pool.geometry, touched.cells)):
            assert list(dict.fromkeys(np.broadcast(*found))) == list(dict.fromkeys(expected))
    assert ways == {int, np.ndarray}


def test_a_table_that_changed_in_place_is_declared_as_it_is_now():
    with HostDevice() as device:
        sanitizer, table = Sanitizer(), np.array([1, 2])
        KVCache(4, 16, layout=LAYOUT, device=device, sanitizer=sanitizer)
        for page in (2, 2, 3):
            table[1] = page
            sanitizer.declare(0, "latent", reads=table)
        assert [entry.pages.tolist() for entry in sanitizer.run().history.entries] == [[1, 2], [1, 2], [1, 3]]
        table[1] = 5
        with pytest.raises(InvalidArgument, match="from 0 to 4"):
            sanitizer.declare(0, "latent", reads=table)


def test_the_stand_in_s_kv_depends_on_the_whole_prefix_and_on_nothing_after_it():
    def digests(blocks, namespace="", weights="v1"):
        job = Job("job", "id", Request(np.array(blocks), 64, 64 * len(blocks), 1), namespace)
        return job.digests(weights)[:192]

    usual = digests([0, 1, 2])
    assert len(set(usual)) == 192 and (usual == digests([0, 1, 2, *range(100)])).all()
    for other in (digests([1, 0, 2]), digests([0, 1, 2], "other"), digests([0, 1, 2], weights="v2")):
        assert (usual != other).all()
    assert (usual == digests([0, 7, 2])).tolist() == [True] * 64 + [False] * 128
