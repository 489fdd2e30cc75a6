"""The sdist, the wheel made from it, and an install with no compiler."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.support import ROOT

pytest.importorskip("build")
pytest.importorskip("pybind11")

USE = """
import warnings, torch, haframe_fast as hf, importlib.util
with warnings.catch_warnings(record=True) as caught:
    frame = hf.build_frame(hf.Taxonomy.from_paths([("a", "b"), ("a", "c"), ("d",)]), gamma=2.0)
    x = torch.ones(2, 3, requires_grad=True)
    hf.FixedFrameLoss(frame)(x, torch.tensor([0, 2])).backward()
assert x.grad.any()
print(hf.__file__, importlib.import_module("haframe_fast.kernels").__path__, *(w.message for w in caught))
"""


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """An sdist of a copy of the checkout, and a wheel of that sdist, made without any compiler."""
    folder = tmp_path_factory.mktemp("packaging")
    leftovers = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "dist", "build", "venv")
    shutil.copytree(ROOT, folder / "checkout", ignore=leftovers)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HAFRAME_FAST_")}
    environment |= {"CC": "no-such-compiler", "CXX": "no-such-compiler", "CUDA_HOME": str(folder)}
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, folder / "checkout"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "slow pure-PyTorch path" in result.stdout + result.stderr
    return folder


def test_the_sdist_has_every_kernel_source(dist):
    with tarfile.open(next(dist.glob("*.tar.gz"))) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    sources = {
        path.relative_to(ROOT).as_posix()
        for pattern in ("csrc/*/[!._]*", "kernels/*.py")
        for path in ROOT.glob(pattern)
    }
    assert sources <= names


def test_the_wheel_installs_one_package(dist):
    names = zipfile.ZipFile(next(dist.glob("*.whl"))).namelist()
    assert {name.partition("/")[0] for name in names if ".dist-info" not in name} == {"haframe_fast"}
    assert {f"haframe_fast/kernels/{path.name}" for path in ROOT.glob("kernels/*.py")} <= set(names)
    assert not (ROOT / "kernels" / "__init__.py").exists()


def test_without_a_compiler_it_runs_and_says_that_it_is_slow(dist, tmp_path):
    zipfile.ZipFile(next(dist.glob("*.whl"))).extractall(tmp_path)
    # Keep the package from finding the extensions of the install that runs these tests.
    isolate = "import pkgutil, sys; pkgutil.extend_path = lambda path, name: path\n"
    isolate += "sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in f.__module__]\n"
    result = subprocess.run(
        [sys.executable, "-c", isolate + USE], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert str(tmp_path / "haframe_fast" / "kernels") in result.stdout
    assert "slow pure-PyTorch path" in result.stdout
    assert "install a C++17 compiler" in result.stdout


def test_importing_starts_no_device_and_no_compiler(tmp_path):
    program = (
        "import sys, torch, haframe_fast\n"
        "print(torch.cuda.is_initialized(), {'triton', 'torch._dynamo', 'matplotlib'} & set(sys.modules))"
    )
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert result.stdout.split() == ["False", "set()"]
