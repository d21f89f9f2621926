"""Lets SGLang be imported on a machine with no GPU."""

import importlib.abc
import importlib.machinery
import sys
from unittest.mock import MagicMock


class _Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ("torchvision", "sgl_kernel"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return MagicMock()

        module.__getattr__ = attribute


def stand_in_for_gpu_packages():
    """SGLang imports them, and its bookkeeping and storage never call them."""
    from transformers.utils import is_torchvision_available

    is_torchvision_available()  # so that transformers remembers the true answer
    sys.meta_path.append(_Absent())
