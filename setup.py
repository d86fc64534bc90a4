"""Builds the CPU kernels. The rest of the package is described in pyproject.toml.

Where no compiler works, zig's is fetched for the build. If the kernels still cannot be built, the package installs
without them, with a note for `fulltilt doctor`. FULLTILT_KERNELS=required makes that an error, and =none skips them.
"""

import os
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent / "csrc"))
import building

WANTED = os.environ.get("FULLTILT_KERNELS", "")
STABLE_ABI = sys.version_info >= (3, 12) and not sysconfig.get_config_var("Py_GIL_DISABLED")
COMPILER = None if WANTED == "none" else building.system_compiler()


class BuildKernels(build_ext):
    def run(self) -> None:
        file = Path(self.get_ext_fullpath("fulltilt._native"))  # for an editable install, among the sources
        file.parent.mkdir(parents=True, exist_ok=True)
        (note := file.with_name("_native_error.txt")).unlink(missing_ok=True)
        try:
            self._build(file)
        except building.BuildError as error:
            if WANTED == "required":
                sys.exit(f"error: the kernels cannot be built. {error}")
            self.warn(f"fulltilt is installed without its CPU kernels. {error}")
            file.unlink(missing_ok=True)
            note.write_text(f"{error}\n", encoding="utf-8")

    def _build(self, file: Path) -> None:
        if WANTED == "none":
            raise building.BuildError("FULLTILT_KERNELS=none was set when the package was built.")
        building.require_headers(python := building.Python.running(stable_abi=STABLE_ABI))
        compiler = COMPILER or building.Target().zig()
        with tempfile.TemporaryDirectory() as folder:
            kernels = building.compile_kernels(compiler, building.Target(), Path(folder))
            building.link_extension(compiler, building.Target(), python, kernels, file)


# A folder that lasted would keep the modules that an earlier checkout had.
with tempfile.TemporaryDirectory() as scratch:
    setup(
        ext_modules=[Extension("fulltilt._native", [], py_limited_api=STABLE_ABI, optional=True)],
        cmdclass={"build_ext": BuildKernels},
        setup_requires=[building.ZIG] if not COMPILER and WANTED != "none" and building.zig_has_a_wheel() else [],
        options={"build": {"build_base": scratch}, "bdist_wheel": {"py_limited_api": "cp312"} if STABLE_ABI else {}},
    )
