"""Copy plans against an oracle that names every byte of a pool."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvcache import Component, CopyPlan, Geometry, InvalidArgument, Layout, Route, Shard
from kvcache.geometry import FEW_PAGES
from kvcache.plan import execute

ITEM_BYTES = {"fp8": 1, "bf16": 2, "fp32": 4}


def addresses(geometry):
    """The offset of each (page, layer, component, token, head, byte), found by counting through the pool."""
    pages, planes = range(geometry.num_pages + 1), geometry.layout.planes
    order = product(pages, planes) if geometry.page_first else ((page, plane) for plane in planes for page in pages)
    found, offset = {}, 0
    for page, (layer, c) in order:
        if page == 0 and not geometry.page_first:
            offset += -offset % 256
        for place in product(range(geometry.page_size), c.heads, range(c.head_dim * ITEM_BYTES[c.dtype])):
            found[page, layer, c.name, *place] = offset
            offset += 1
    assert offset == geometry.num_bytes
    return found


@st.composite
def routes(draw):
    num_layers, page_size = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    some_layers = st.none() | st.sets(st.integers(0, num_layers - 1)).map(tuple)
    shapes = st.tuples(st.sampled_from([4, 2, 1]), st.integers(1, 3), st.sampled_from(list(ITEM_BYTES)))
    extra = [Component(name, *draw(shapes), draw(some_layers)) for name in "bc"[: draw(st.integers(0, 2))]]
    layout = Layout(num_layers, (Component("a", *draw(shapes)), *extra))

    def side():
        tp_size, pp_size = draw(st.sampled_from([1, 2, 4, 8])), draw(st.integers(1, num_layers))
        shard = Shard(draw(st.integers(0, tp_size - 1)), tp_size, draw(st.integers(0, pp_size - 1)), pp_size)
        part = layout.shard(shard) if draw(st.booleans()) else layout
        return Geometry(part, draw(st.integers(4, 6)), page_size, draw(st.booleans()))

    return Route(side(), side())


page_lists = st.permutations(range(5)) | st.just([0, 1, 2, 3, 4]) | st.just([3, 4, 0, 1, 2])


def ids(*pages):
    return np.array(pages, np.int32)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(routes(), page_lists, page_lists, st.sampled_from([5, 3, 1, 0]), st.data())
def test_a_plan_moves_exactly_the_bytes_that_both_sides_have(route, sources, destinations, count, data):
    planes = data.draw(st.none() | st.permutations(list(route.overlap)).map(lambda planes: planes[::2]))
    chosen = {(layer, c.name) for n, (layer, c) in enumerate(route.src.layout.planes) if planes is None or n in planes}
    moves, there = dict(zip(sources[:count], destinations, strict=False)), addresses(route.dst)
    expected = sorted(
        (offset, there[moves[page], *rest])
        for (page, *rest), offset in addresses(route.src).items()
        if page in moves and tuple(rest[:2]) in chosen and (0, *rest) in there
    )
    plan = route.plan(ids(*moves), ids(*moves.values()), planes)
    assert sorted((a + i, b + i) for a, b, n in zip(*plan, strict=True) for i in range(n)) == expected
    assert plan.num_bytes == len(expected) and (plan.length > 0).all()

    rng = np.random.default_rng(0)
    src, dst = (rng.integers(0, 256, side.num_bytes, np.uint8) for side in (route.src, route.dst))
    wanted = dst.copy()
    for a, b in expected:
        wanted[b] = src[a]
    execute(plan, src, dst)
    assert (dst == wanted).all()


@pytest.mark.parametrize(
    ("src_page_first", "dst_page_first", "num_fragments"),
    [(False, False, 2 * 6), (True, True, 2), (False, True, 5 * 6), (True, False, 5 * 6)],
)
def test_neighbours_are_merged(src_page_first, dst_page_first, num_fragments):
    src, dst = (Geometry(Layout.mha(3, 2, 8, "bf16"), 9, 4, first) for first in (src_page_first, dst_page_first))
    assert len(Route(src, dst).plan(ids(1, 2, 3, 7, 8), ids(4, 5, 6, 7, 8)).length) == num_fragments


@pytest.mark.parametrize("count", [FEW_PAGES, FEW_PAGES + 1])
def test_short_and_long_lists_of_pages_are_merged_and_checked_alike(count):
    pool = Geometry(Layout.mla(1, 8, "uint8"), 2 * count, 1)
    route, sources = Route(pool, pool), np.arange(1, count + 1, dtype=np.int32)
    destinations = np.roll(sources, 3) + count
    assert np.array_equal(
        route.plan(sources, destinations), 8 * ids((1, 4), (2 * count - 2, count + 1), (3, count - 3))
    )
    for bad in ((sources - 2, destinations), (sources, destinations + 1)):
        with pytest.raises(InvalidArgument, match="page ids"):
            route.plan(*bad)


@pytest.mark.parametrize("unit", [1, 6, 4097])
def test_execute_with_small_and_large_fragments(unit):
    src = np.random.default_rng(0).integers(1, 256, 7 * unit + 1, np.uint8)
    dst = np.zeros_like(src)
    execute(CopyPlan(*np.array([[0, 4], [5, 1], [2, 3]]) * unit), src, dst)
    gap = np.zeros(unit, np.uint8)
    assert (dst == np.concatenate([gap, src[4 * unit : 7 * unit], gap, src[: 2 * unit], [0]])).all()


def test_a_copy_that_cannot_be_planned_is_refused():
    layout = Layout.mha(2, 2, 8, "bf16")
    pool = Geometry(layout, 4, 4)
    route = Route(pool, Geometry(layout.shard(Shard(pp_size=2)), 2, 4))
    for bad in (
        lambda: Route(pool, Geometry(layout, 4, 2)),
        lambda: Route(pool, Geometry(Layout.mha(2, 2, 8, "fp16"), 4, 4)),
        lambda: route.plan(ids(1, 2), ids(1)),
        lambda: route.plan(ids(5), ids(1)),
        lambda: route.plan(ids(1), ids(3)),
        lambda: route.plan(ids(-1), ids(1)),
        lambda: route.plan(ids(1), ids(1), [2]),
    ):
        with pytest.raises(InvalidArgument):
            bad()
