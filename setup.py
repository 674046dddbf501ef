"""Compiles the native kernels where that is possible, and otherwise leaves them out. pyproject.toml has the rest."""

import importlib.util
import os
import shlex
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

# Fast math would lose NaN and infinity. No -march either: the source chooses its instructions when it is loaded.
FLAGS = ["-std=c++17", "-O3", "-ffp-contract=fast", "-fPIC", "-fvisibility=hidden", "-shared"]

KERNELS = Extension(
    "luxpy.kernels.native._compiled",
    sources=["luxpy/kernels/native/binding.cc", "luxpy/kernels/native/instructions.cc"],
    optional=os.environ.get("LUXPY_REQUIRE_NATIVE") != "1",
    py_limited_api=True,  # for a file name that every Python finds
)


def xla_headers() -> Path:
    """Return the folder of XLA's FFI headers, without importing jaxlib."""
    jaxlib = importlib.util.find_spec("jaxlib")
    if jaxlib is None or jaxlib.origin is None:
        raise CompileError("luxpy's native kernels need jaxlib's headers, and the build's environment has no jaxlib.")
    return Path(jaxlib.origin).with_name("include")


class BuildKernels(build_ext):
    """Builds a plain shared library for ctypes, with neither Python's headers nor the flags that built Python."""

    def run(self) -> None:
        # If the build fails, a library from older sources must not stay in use.
        Path(self.build_lib, self.get_ext_filename(KERNELS.name)).unlink(missing_ok=True)
        Path(self.get_ext_fullpath(KERNELS.name)).unlink(missing_ok=True)
        super().run()

    def build_extension(self, ext: Extension) -> None:
        library = Path(self.get_ext_fullpath(ext.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        compile_flags, link_flags = (shlex.split(os.environ.get(name, "")) for name in ("CXXFLAGS", "LDFLAGS"))
        command = [*compiler, *compile_flags, *FLAGS, "-isystem", str(xla_headers()), *ext.sources, *link_flags]
        try:
            subprocess.run([*command, "-o", str(library)], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(f"luxpy's native kernels could not be compiled: {error}") from error


class WheelForAnyPython(bdist_wheel):
    """Tags the wheel with its platform alone, since the library uses nothing of Python."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(ext_modules=[KERNELS], cmdclass={"build_ext": BuildKernels, "bdist_wheel": WheelForAnyPython})
