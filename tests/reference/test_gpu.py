"""The reference engine with its weights and pages on a GPU."""

import pytest

from kvfence.canary import PATHS, CanaryReference
from kvfence.reference import (
    DEFAULT_MODEL,
    Cluster,
    ClusterProber,
    Engine,
    Model,
    Setup,
    WorkerProcess,
    default_canaries,
)
from stress.demo import plain_tokens
from stress.demo.stories import story
from tests.reference.rig import among_aborts, prompts

pytestmark = pytest.mark.gpu


def test_speculation_is_plain_transformers(tiny_folder, draft_folder):
    batch = prompts(1, 16, 70)
    with Engine(Model(tiny_folder, device="cuda"), Model(draft_folder, device="cuda")) as engine:
        assert [g.tokens for g in engine.generate(batch, 24)] == plain_tokens(tiny_folder, batch, 24, "cuda")


def test_transfers_reloads_and_canaries_between_processes(smol, tmp_path):
    wanted, doomed = (smol.chat(text) for text in story(0))
    expected = plain_tokens(DEFAULT_MODEL, [wanted], 32, "cuda")
    for restart in range(2):
        roles = ("prefill", "decode")
        setups = {role: Setup(role, device="cuda", num_host_pages=256, disk=tmp_path / role) for role in roles}
        with Cluster({role: WorkerProcess(setup) for role, setup in setups.items()}) as cluster:
            assert among_aborts(cluster, [wanted], [doomed] * 4, 32) == expected
            assert (cluster.status("prefill").hit_tokens["disk"] > 0) == restart
            prober = ClusterProber(cluster, "decode", "prefill", evict=True)
            assert CanaryReference.record(prober, default_canaries(smol)).check(prober).paths("passed") == list(PATHS)


def test_the_demo(kvfence):
    for scenario in kvfence("demo", "--backend", "cuda", "--json")["scenarios"]:
        assert [variant["corrupt"] for variant in scenario["variants"]] == [1, 0]
