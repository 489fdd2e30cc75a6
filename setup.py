"""Builds the native extensions. They do not link against torch, so build isolation works."""

import os
import sys
import tempfile
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, CompileError

sys.path.insert(0, str(Path(__file__).resolve().parent))  # a build front end leaves this folder out
import cuda_build


def is_set(name: str) -> bool:
    return os.environ.get(name) == "1"


def files(folder: str, *patterns: str) -> list[str]:
    return sorted(path.as_posix() for pattern in patterns for path in Path(folder).glob(pattern))


class BuildExtensions(build_ext):
    """setuptools only warns where an optional extension fails. The package then runs without it."""

    def build_extension(self, ext: Extension) -> None:
        if ext.name == cuda.name:
            self.build_cuda(ext)
            return
        if self.links_with("-fopenmp"):
            ext.extra_compile_args.append("-fopenmp")
            ext.extra_link_args.append("-fopenmp")
        try:
            super().build_extension(ext)
        except CCompilerError as error:
            advice = "Without it, haframe_fast runs its slow pure-PyTorch path: install a C++17 compiler"
            raise CompileError(f"the CPU kernel was not built ({error}). {advice}") from None

    def build_cuda(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name))
        output.unlink(missing_ok=True)  # an earlier build must not be shipped in place of this one
        if is_set("HAFRAME_FAST_SKIP_CUDA"):
            raise CompileError("HAFRAME_FAST_SKIP_CUDA is set")
        try:
            cuda_build.build(output, ext.include_dirs)
        except cuda_build.CudaBuildError as error:
            raise CompileError(f"the CUDA kernels were not built: {error}") from None

    def links_with(self, flag: str) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text("#include <omp.h>\nint probe() { return omp_get_max_threads(); }\n")
            try:
                objects = self.compiler.compile([str(source)], output_dir=folder, extra_postargs=[flag])
                self.compiler.link_shared_object(
                    objects, str(Path(folder, "probe.so")), extra_postargs=[flag]
                )
            except CCompilerError:
                return False
        return True


cpu = Pybind11Extension(
    "haframe_fast._cpu",
    files("csrc/cpu", "*.cpp"),
    depends=files("csrc/cpu", "*.h"),
    cxx_std=17,
    extra_compile_args=["-O2", "-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi", "-pthread"],
    optional=not is_set("HAFRAME_FAST_REQUIRE_CPU"),
)

cuda = Pybind11Extension(
    "haframe_fast._cuda", files("csrc/cuda", "*.cpp"), optional=not is_set("HAFRAME_FAST_REQUIRE_CUDA")
)

with ParallelCompile("MAX_JOBS"):
    setup(
        # kernels/ has no __init__.py: from the checkout's root it would shadow Hugging Face's `kernels`.
        packages=[*find_packages(include=["haframe_fast*"]), "haframe_fast.kernels"],
        package_dir={"haframe_fast": "haframe_fast", "haframe_fast.kernels": "kernels"},
        package_data={"haframe_fast": ["py.typed"]},
        ext_modules=[cpu, cuda],
        cmdclass={"build_ext": BuildExtensions},
    )
