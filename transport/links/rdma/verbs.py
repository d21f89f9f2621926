"""Loads pyverbs, wherever the distribution put it and whichever generation it is."""

import functools
import importlib
import importlib.machinery
import importlib.util
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

from kvcache import Unavailable

_PYTHON = "{}.{}".format(*sys.version_info)
_SYSTEM_FOLDERS = ["/usr/lib/python3/dist-packages", f"/usr/lib64/python{_PYTHON}/site-packages"]
_NAMES = {
    "addr": ("AHAttr", "GID", "GlobalRoute"),
    "cq": ("CQ", "cqe_status_to_str"),
    "device": ("Context", "get_device_list"),
    "mr": ("DmaBufMR", "MR"),
    "pd": ("PD",),
    "pyverbs_error": ("PyverbsError",),
    "qp": ("QP", "QPAttr", "QPCap", "QPInitAttr"),
    "wr": ("RecvWR", "SGE", "SendWR"),
}


@functools.cache
def load() -> SimpleNamespace:
    """The classes that the link uses, and every `IBV_` constant."""
    # Importing pyverbs calls logging.basicConfig, which does nothing while the root logger has a handler.
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        _import_package()
        names = {
            name: getattr(importlib.import_module(f"pyverbs.{module}"), name)
            for module, members in _NAMES.items()
            for name in members
        }
        return SimpleNamespace(**names, **constants())
    except (ImportError, AttributeError) as error:
        raise Unavailable(
            f"the rdma link needs pyverbs ({error}). Install the distribution's package: `apt install python3-pyverbs "
            f"ibverbs-providers` or `dnf install python3-pyverbs`. It is found from inside a virtual environment, "
            f"but only by the same version of Python as /usr/bin/python3, and this is {_PYTHON}"
        ) from None
    finally:
        logging.root.removeHandler(placeholder)


def constants() -> dict[str, int]:
    """Older releases have them at the top of `enums`, and newer ones in the classes of `libibverbs_enums`."""
    module: ModuleType
    try:
        module = importlib.import_module("pyverbs.libibverbs_enums")
    except ImportError:
        module = importlib.import_module("pyverbs.enums")
    found = {}
    for outer, item in vars(module).items():
        for name, value in getattr(item, "__members__", {outer: item}).items():
            if name.startswith("IBV_") and isinstance(value, int):
                found[name] = int(value)
    return found


@contextmanager
def reraise(kind: type[Exception], what: str) -> Iterator[None]:
    try:
        yield
    except load().PyverbsError as error:
        raise kind(f"{what}: {error}") from None


def _import_package() -> None:
    """A virtual environment hides the system's packages. Take this one alone, so that no other is shadowed."""
    if importlib.util.find_spec("pyverbs") is not None:
        return
    spec = importlib.machinery.PathFinder.find_spec("pyverbs", _SYSTEM_FOLDERS)
    if spec is None or spec.loader is None:
        raise ImportError("it is not installed")
    sys.modules["pyverbs"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
