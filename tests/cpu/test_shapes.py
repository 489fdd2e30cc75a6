"""The kernels at AVX-512's vector width, built for any processor with bounds checks, and under Clang."""

import importlib.util
import shutil
import subprocess
import sysconfig

import pytest
import torch

import haframe_fast as hf
from haframe_fast import synthetic
from haframe_fast.backends import cpu
from tests.support import ROOT, compare_products_with_reference, compare_with_reference

OTHER_SETS = """#include "calls.h"
#ifdef HAFRAME_X86
const haframe::Kernels haframe::avx2::kKernels{}, haframe::avx512::kKernels{};
#endif
"""


def build_wide(folder):
    pybind11 = pytest.importorskip("pybind11")
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    source = ROOT / "csrc" / "cpu"
    (folder / "others.cpp").write_text(OTHER_SETS)
    files = [
        folder / "others.cpp",
        *(source / f"{name}.cpp" for name in ("isa_portable", "plan", "runtime", "bindings")),
    ]
    flags = ["-std=c++17", "-O0", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread", "-Wno-psabi"]
    checks = ["-D_GLIBCXX_ASSERTIONS", "-ftrapv", "-DHAFRAME_VECTOR_BYTES=64"]
    includes = [f"-I{path}" for path in (source, pybind11.get_include(), sysconfig.get_paths()["include"])]
    subprocess.run(["g++", *flags, *checks, *includes, *files, "-o", folder / "_cpu.so"], check=True)
    spec = importlib.util.spec_from_file_location("wide._cpu", folder / "_cpu.so")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
@pytest.mark.parametrize("name", ["avx512", "avx2", "portable"])
def test_clang_takes_the_kernels(name):
    command = ["clang++", "-std=c++17", "-fsyntax-only", ROOT / "csrc" / "cpu" / f"isa_{name}.cpp"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_sixteen_lanes(tmp_path, monkeypatch):
    wide = build_wide(tmp_path)
    monkeypatch.setattr(cpu, "extension", lambda: wide)
    monkeypatch.setattr(cpu, "_kernels", lambda: wide.INSTRUCTION_SETS["portable"])
    monkeypatch.setattr(cpu, "_piece_size", lambda tables: 50)
    for classes, method in [(11, "tree"), (203, "tree"), (43, "eigen")]:
        frame = hf.build_frame(
            synthetic.ragged_taxonomy(classes), gamma=2.0, method=method, seed=16, dtype=torch.float64
        )
        for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
            for rows in (2, 5, 37):
                features = torch.randn(rows, classes).to(dtype)
                options = {"label_smoothing": 0.1 * (rows > 16), "partial_labels": True}
                labels = torch.randint(classes + len(frame.tables.ancestor_spans), (rows,))
                for target in (labels, torch.randn(rows, classes).softmax(1)):
                    compare_with_reference("cpu", frame, features, target, **options)
                if method == "tree":
                    compare_products_with_reference("cpu", frame, features)
