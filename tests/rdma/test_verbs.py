"""Loading pyverbs, against stand-ins for the distribution's package."""

import logging
import sys

import pytest

from kvcache import Unavailable
from kvcache.host import HostMemory
from transport.links.rdma import RdmaLink, verbs

OLD = "enums", "IBV_QPT_RC = 2\nIBV_WR_RDMA_WRITE = 0\n"
NEW = (
    "libibverbs_enums",
    "from enum import IntEnum, IntFlag\n"
    "ibv_qp_type = IntEnum('ibv_qp_type', {'IBV_QPT_RC': 2})\n"
    "ibv_wr_opcode = IntFlag('ibv_wr_opcode', {'IBV_WR_RDMA_WRITE': 0})\n",
)


def forget_pyverbs():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "pyverbs"}


@pytest.fixture
def system(tmp_path, monkeypatch):
    """An empty folder of system packages, outside the path."""
    real = forget_pyverbs()
    monkeypatch.setattr(verbs, "load", verbs.load.__wrapped__)
    monkeypatch.setattr(verbs, "_SYSTEM_FOLDERS", [str(tmp_path)])
    monkeypatch.setattr(sys, "path", [path for path in sys.path if "-packages" not in path])
    yield tmp_path
    forget_pyverbs()
    sys.modules.update(real)


def install(system, enums, text):
    (package := system / "pyverbs").mkdir()
    (package / "__init__.py").write_text("import logging\nlogging.basicConfig(level=logging.INFO)\n")
    (package / f"{enums}.py").write_text(text)
    for module in verbs._NAMES:
        (package / f"{module}.py").write_text("".join(f"class {name}: ...\n" for name in verbs._NAMES[module]))


@pytest.mark.parametrize("generation", [OLD, NEW], ids=["44", "59"])
def test_both_generations_give_plain_integers(system, generation):
    install(system, *generation)
    loaded = verbs.load()
    assert (loaded.IBV_QPT_RC, loaded.IBV_WR_RDMA_WRITE) == (2, 0)
    assert type(loaded.IBV_QPT_RC) is type(loaded.IBV_WR_RDMA_WRITE) is int


def test_loading_exposes_no_other_system_package_and_leaves_logging_alone(system, monkeypatch):
    install(system, *OLD)
    (system / "a_system_package.py").touch()
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        level = logging.root.level
        verbs.load()
        assert (logging.root.handlers, logging.root.level) == ([], level)
    with pytest.raises(ImportError):
        import a_system_package  # noqa: F401


def test_without_pyverbs_the_link_says_what_to_install(system):
    with pytest.raises(Unavailable, match="apt install python3-pyverbs"):
        RdmaLink(HostMemory(1))


def test_a_pyverbs_built_for_another_python_is_explained(system):
    install(system, *OLD)
    (system / "pyverbs/addr.py").rename(system / "pyverbs/addr.cpython-39-x86_64-linux-gnu.so")
    with pytest.raises(Unavailable, match="same version of Python"):
        verbs.load()
