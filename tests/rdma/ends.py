"""What the tests ask of either process. Functions that run in the child have to be importable from here."""

import json
import os
import subprocess
import threading
from pathlib import Path

from kvcache.host import HostMemory
from tests.transport.pairs import End
from transport.links.rdma import RdmaLink, queue_pair


def make_end(num_bytes, devices):
    memory = HostMemory(num_bytes)
    return End(memory, RdmaLink(memory, devices))


def set_send_depth(depth):
    previous, queue_pair.SEND_DEPTH = queue_pair.SEND_DEPTH, depth
    return previous


def queue_pairs(pid=None):
    """The process's queue pairs, as the kernel lists them."""
    listed = subprocess.run(["rdma", "--json", "resource", "show", "qp"], check=True, stdout=subprocess.PIPE).stdout
    return {(qp["ifname"], qp["lqpn"]) for qp in json.loads(listed) if qp.get("pid") == (pid or os.getpid())}


def thread_state():
    """The scheduler's state letter for the link's thread, and how many times it has left a processor."""
    (thread,) = (thread for thread in threading.enumerate() if thread.name == "kvfence-rdma")
    lines = Path(f"/proc/self/task/{thread.native_id}/status").read_text().splitlines()
    return " ".join(line.split()[1] for line in lines if line.startswith("State") or "ctxt_switches" in line)
