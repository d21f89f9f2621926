"""Builds native/ into a plain shared library inside kvcache. The rest of the packaging is in pyproject.toml."""

import os
from glob import glob

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        """The extra dot keeps tools that import every module from taking it for one."""
        return os.path.join(*fullname.split(".")) + ".host.so"


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


library = Extension(
    "kvcache.libkvfence",
    sources=sorted(glob("native/*.c")),
    depends=["native/kvfence.h"],
    extra_compile_args=["-std=gnu11", "-O3", "-Wall", "-Wextra", "-fvisibility=hidden", "-pthread"],
    extra_link_args=["-pthread"],
    optional=True,  # the simulator needs no C, so a missing compiler does not stop the install
)
setup(ext_modules=[library], cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForAnyPython})
