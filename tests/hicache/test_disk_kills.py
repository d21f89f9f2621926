"""SIGKILL at any moment."""

import signal
import subprocess
import time

import numpy as np
import pytest

from hicache.disk.folder import DRAFT
from hicache.disk.table import RECORD
from tests.hicache.disk_process import CAPACITY, CHAIN_PAGES, PROGRESS, big_user
from tests.hicache.namespaces import ROOT, python, run
from tests.hicache.stores import User, chain, disk_tier, key, until


def kill_a_writer(folder, progress, delay_s):
    enough = progress["written"][0] + 8  # the store is full by then, so every write evicts
    command = python("tests.hicache.disk_process", "write_for_ever", folder, progress.filename)
    with subprocess.Popen(command, cwd=ROOT) as writer:
        try:
            until(lambda: progress["written"][0] >= enough or writer.poll() is not None)
            time.sleep(delay_s)  # picks the moment, and waits for nothing
        finally:
            writer.kill()
    assert writer.returncode == -signal.SIGKILL


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("wanted", [10, pytest.param(200, marks=pytest.mark.slow)])
def test_every_page_served_after_a_kill_is_right(tmp_path, wanted):
    folder, rng = tmp_path / "store", np.random.default_rng(wanted)
    progress = np.memmap(tmp_path / "progress", PROGRESS, "w+", shape=1)
    kills = in_write = between_records = served = 0
    while in_write < wanted or not between_records:
        kills += 1
        assert kills < 20 * wanted, "too few kills came during a write"
        progress["writing"] = 0
        kill_a_writer(folder, progress, rng.uniform(0, 0.003))
        writing, last, dropped = progress[0].item()
        in_write += writing
        # In a full store, an empty record shows that a write had taken its slots and not yet filled them.
        between_records += np.count_nonzero(np.fromfile(folder / "index", RECORD)["stamp"]) < CAPACITY
        with big_user(folder) as user:
            for number in range(last - 5, last + 2):
                results = [user.read([page_key]) for page_key in chain(number, CHAIN_PAGES)]
                assert set(results) <= ({(1, None)} if number == last else {(1, None), (0, "absent")})
                served += results.count((1, None))
            assert user.store.salt(key(dropped), create=False) is None
            assert user.store.salt(key(dropped - 1), create=False) is not None
    print(f"{kills} kills, {in_write} inside write(), {between_records} with slots half filled; {served} pages checked")


def test_a_kill_at_each_system_call_of_a_first_run(tmp_path):
    run(python("tests.hicache.disk_process", "die_at_each_step", tmp_path))
    folders, counts = list(tmp_path.iterdir()), set()
    assert any((folder / DRAFT).exists() for folder in folders)
    for folder in folders:
        with User(disk_tier(folder, 4)) as user:
            reads = [user.read(chain(label, 3)) for label in "ab"]
            assert {why for _, why in reads} <= {None, "absent"}
            counts.add(tuple(count for count, _ in reads))
            assert (user.write(chain("c", 4)), user.read(chain("c", 4))) == (4, (4, None))
    assert counts >= {(0, 0), (3, 0), (1, 0), (1, 3)}
