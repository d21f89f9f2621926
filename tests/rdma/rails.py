"""The RDMA devices that tests use, and control over the wires between them in the guest.

On a machine with real devices both ends use all of them, and no wire is touched: a test that needs one is skipped.
"""

import json
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

IN_GUEST = Path("/sys/class/infiniband/rxe_kvsend0").exists()
RAILS = (0, 1)
SENDER = [f"rxe_kvsend{rail}" for rail in RAILS] if IN_GUEST else None
RECEIVER = [f"rxe_kvrecv{rail}" for rail in RAILS] if IN_GUEST else None
PATIENCE_S = 60


def require_guest():
    if not IN_GUEST:
        import pytest  # here, because child processes import this module and imports are slow in the guest

        pytest.skip("needs the guest's own wires: scripts/test-rdma --guest")


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def sent_bytes():
    """What the sender's side has put on each rail so far, headers included."""
    require_guest()
    return [int(Path(f"/sys/class/net/kvsend{rail}/statistics/tx_bytes").read_text()) for rail in RAILS]


def queued_packets():
    """How many of the sender's packets netem is holding now."""
    return sum(queue["qlen"] for queue in json.loads(_tc("-json", "-statistics", "qdisc")) if queue["kind"] == "netem")


@contextmanager
def netem(*settings, rails=RAILS):
    """Apply netem to what the sender sends, as in `netem("delay", "2s")` or `netem("rate", "1mbit")`.

    Leaving waits until every held packet has been delivered. A write that has no answer for 3.8 s fails at the sender.
    """
    require_guest()
    interfaces = [f"kvsend{rail}" for rail in rails]
    for interface in interfaces:
        _tc("qdisc", "add", "dev", interface, "root", "netem", "limit", "100000", *settings)
    try:
        yield
        until(lambda: not queued_packets())
    finally:
        for interface in interfaces:
            _tc("qdisc", "del", "dev", interface, "root")


def _tc(*arguments):
    return subprocess.run(["tc", *arguments], check=True, stdout=subprocess.PIPE).stdout
