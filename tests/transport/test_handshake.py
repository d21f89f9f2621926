"""Who may work with whom, and over which link."""

import logging

import pytest

from kvcache import InvalidArgument, Layout, Unavailable
from tests.transport.cluster import HEAD_DIM, SimCluster, prompt
from transport import LinkError, Network, Refused
from transport.links.shm import ShmLink
from transport.messages import HEADER, Grant, Hello, Welcome, encode

A, B = prompt(1), prompt(2)


def refusal(cluster, prefill, decode):
    request = decode.receive("r", B, prefill)
    cluster.outcome(request)
    cluster.settle()
    assert isinstance(request.error, Refused)
    return str(request.error)


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ({"model": "other"}, "model differs: prefill has '', decode has 'other'"),
        ({"weights_version": "v2"}, "weights version differs: prefill has '', decode has 'v2'"),
        ({"layout": Layout.mha(2, 4, 2 * HEAD_DIM, "fp16")}, "layout differs"),
        ({"layout": Layout.mha(3, 4, HEAD_DIM, "fp32")}, 'decode has "3 layers'),
        ({"page_size": 8}, "page size differs: prefill has 4, decode has 8"),
        ({"key_lookahead": 1}, "key lookahead differs"),
        ({"context_limit": 100}, "context limit differs: prefill has None, decode has 100"),
    ],
)
def test_a_difference_is_named(option, words):
    sim = SimCluster()
    prefill, decode = sim.prefill(), sim.decode(**option)
    why = refusal(sim, prefill, decode)
    assert words in why
    assert why.count("differs") == 1
    assert not prefill.worker.stats().links
    assert not decode.tap.of(Grant)


def test_another_protocol_version_is_answered_with_the_header_alone(sim):
    prefill, decode = sim.prefill(), sim.decode()
    decode.tap.hold(Hello)
    prefill.tap.hold(bytes)
    request = decode.receive("r", A, prefill)
    decode.tap.inject(b"\0\2" + encode(decode.tap.held[0])[2:], b"\0\2")
    sim.run(1)
    assert prefill.tap.sent == [HEADER]
    prefill.tap.inject(b"\0\2")
    sim.outcome(request)
    assert isinstance(request.error, Refused)
    assert "protocol version differs: this worker has 1, its peer has 2" in str(request.error)


@pytest.mark.parametrize("pause_s", [0, 5], ids=["recent", "greeted-again"])
@pytest.mark.parametrize("first", [0, 1], ids=["prefill", "decode"])
def test_new_weights_are_refused_until_both_have_them(sim, first, pause_s):
    sides = prefill, decode = sim.prefill(), sim.decode()
    sim.transfer(prefill, decode, A)
    sim.run(pause_s)
    sides[first].cache.invalidate("v2")
    request = decode.receive("r", A, prefill)
    sim.outcome(request)
    assert "weights version differs" in str(request.error)
    sides[1 - first].cache.invalidate("v2")
    assert sim.transfer(prefill, decode, A).cached_tokens == 0


def test_kv_computed_under_old_weights_is_not_sent_for_new(sim):
    prefill, decode = sim.prefill(), sim.decode()
    job = prefill.prefill("r", A, timeout_s=2)
    for side in (prefill, decode):
        side.cache.invalidate("v2")
    request = decode.receive("r", A, prefill, timeout_s=2)
    sim.until(lambda: job.error and request.error)
    assert not decode.cache.pool.memory.array.any()


@pytest.mark.parametrize(
    ("ours", "theirs", "chosen"),
    [(None, None, "shm"), (["tcp"], None, "tcp"), (None, ["tcp"], "tcp"), (None, ["tcp", "shm"], "tcp")],
)
def test_the_best_link_in_common_is_chosen_and_stated(real, caplog, ours, theirs, chosen):
    caplog.set_level(logging.INFO, "kvfence")
    prefill, decode = real.prefill(network=Network(links=ours)), real.decode(network=Network(links=theirs))
    real.transfer(prefill, decode, A)
    assert decode.worker.stats().links == {prefill.worker.address: chosen}
    assert list(prefill.worker.stats().links.values()) == [chosen]
    assert f"receiving from {prefill.worker.address} over {chosen}" in caplog.text
    assert f"sending to a decode worker over {chosen}" in caplog.text
    assert ("not shm: the prefill worker does not have it" in caplog.text) == (ours is not None)


def test_no_link_in_common(real):
    prefill, decode = real.prefill(network=Network(links=["shm"])), real.decode(network=Network(links=["tcp"]))
    assert "no link in common: prefill has shm; not tcp" in refusal(real, prefill, decode)


def failing(error):
    def fail(*args):
        raise error

    return fail


@pytest.mark.parametrize("method", ["connect", "accept"])
def test_a_link_that_cannot_reach_the_peer_gives_way_to_the_next(real, monkeypatch, method):
    monkeypatch.setattr(ShmLink, method, failing(LinkError("another machine")))
    prefill, decode, stuck = real.prefill(), real.decode(), real.decode(network=Network(links=["shm"]))
    real.transfer(prefill, decode, A)
    assert "shm: another machine" in refusal(real, prefill, stuck)
    assert list(prefill.worker.stats().links.values()) == ["tcp"]
    assert len({welcome.session for welcome in prefill.tap.of(Welcome)}) == (1 if method == "connect" else 3)


def test_a_named_link_that_is_missing_is_an_error(real):
    with pytest.raises(Unavailable, match=r"^the cuda-ipc link needs .* GPU"):
        real.decode(network=Network(links=["cuda-ipc", "tcp"]))


@pytest.mark.parametrize("links", ["shm", [], ["nvlink"], [["shm"]], 3])
def test_bad_link_names(real, links):
    with pytest.raises(InvalidArgument, match="links must be a list"):
        real.prefill(network=Network(links=links))


def test_a_pool_that_cannot_be_exported_is_found_at_construction(real, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "kvfence")
    closed, close = [], ShmLink.close
    monkeypatch.setattr(ShmLink, "describe", failing(Unavailable("this pool cannot be exported")))
    monkeypatch.setattr(ShmLink, "close", lambda link: closed.append(close(link)))
    with pytest.raises(Unavailable, match="no shm link: this pool cannot be exported"):
        real.decode(network=Network(links=["shm", "tcp"]))
    prefill, decode = real.prefill(), real.decode()
    assert len(closed) == 2
    assert "no shm link: this pool cannot be exported" in caplog.text
    assert prefill.links[0].name == "shm"  # it can still send
    real.transfer(prefill, decode, A)
    assert "shm" not in decode.worker.stats().links.values()
