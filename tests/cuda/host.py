"""Builds the kernels for the host, and stands in for a GPU below the back end's launcher."""

import ctypes
import fcntl
import functools
import os
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

import cuda_build
from haframe_fast import backends
from haframe_fast.backends import cuda
from haframe_fast.backends.cuda import arguments as cuda_arguments
from haframe_fast.backends.cuda.plan import Limits
from tests.support import ROOT

KERNELS = ROOT / "csrc" / "cuda"
EMULATOR = Path(__file__).with_name("emulator")

# From the table of compute capabilities in NVIDIA's CUDA C++ Programming Guide.
DEVICES = {
    "sm_75": Limits(40, 64 * 1024, 64 * 1024, 0, 16, 1024),
    "sm_80": Limits(108, 163 * 1024, 164 * 1024, 1024, 32, 2048),
    "sm_86": Limits(82, 99 * 1024, 100 * 1024, 1024, 16, 1536),
    "sm_89": Limits(128, 99 * 1024, 100 * 1024, 1024, 24, 1536),
    "sm_90": Limits(132, 227 * 1024, 228 * 1024, 1024, 32, 2048),
}
# One multiprocessor, so that a few rows fill it and its blocks must loop.
SMALL_H100 = DEVICES["sm_90"]._replace(multiprocessors=1, blocks=2)


def find_nvcc():
    return cuda_build.find_nvcc() or pytest.skip("needs nvcc and its headers")


def find_compiler():
    return shutil.which("g++") or pytest.skip("needs g++")


def once(path, make):
    """`path`, made by the first of the test processes that ask for it."""
    with open(path.with_name(path.name + ".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            partial = path.with_name("partial-" + path.name)
            make(partial)
            partial.rename(path)
    return path


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def toolkit_includes():
    """The -I options that nvcc gives its host compiler."""
    command = [find_nvcc(), "--dryrun", "-E", "-x", "cu", os.devnull]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    return [
        word.strip('"') for line in lines if line.startswith("#$ INCLUDES=") for word in line[12:].split()
    ]


def build(folder, sanitizer=None):
    """A library for ctypes, or with a sanitizer the replay program."""
    common = [find_compiler(), "-std=c++17", "-O0" if sanitizer else "-O1", "-fno-strict-aliasing", "-fPIC"]
    kernels = [EMULATOR / "kernels.cpp", f"-I{KERNELS}", *toolkit_includes()]

    def make(path):
        scheduler = path.with_name(path.name + ".o")
        run(
            *common,
            *["-DTELL_TSAN"] * (sanitizer == "thread"),
            "-c",
            EMULATOR / "scheduler.cpp",
            "-o",
            scheduler,
        )
        checks = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", EMULATOR / "replay.cpp"]
        run(*common, *kernels, *(checks if sanitizer else ["-shared"]), scheduler, "-o", path)

    return once(folder / (f"replay-{sanitizer.split(',')[0]}" if sanitizer else "emulator.so"), make)


class EmulatedGpu:
    """Takes the place of `cuda_device.Gpu`, for tensors on the CPU."""

    def __init__(self, library, monkeypatch):
        self.emulate = ctypes.CDLL(str(library)).emulate
        self.emulate.restype = ctypes.c_char_p
        self.limits = SMALL_H100
        self.launched = []
        self.recording = None  # a file for the replay program
        self.paused = False  # record without running
        self._sizes = {}

        address = cuda_arguments.address

        def remember(tensor):
            if tensor is not None and self.recording:
                self._sizes[address(tensor)] = tensor.nbytes, tensor  # kept, so that no address comes twice
            return address(tensor)

        monkeypatch.setattr(cuda_arguments, "address", remember)
        monkeypatch.setattr(cuda, "open_gpu", lambda device: self)
        # Equal frames share their layouts, which are filed under these functions.
        for name in ("prepare_tree", "prepare_shard"):
            monkeypatch.setattr(cuda, name, functools.partial(getattr(cuda, name)))
        backends.choose.cache_clear()

    def launch(self, kernel, grid, threads, shared, arguments):
        assert 0 < grid[0] < 2**31
        assert 0 < grid[1] < 2**16
        assert threads in range(32, 1025, 32)
        assert shared <= self.limits.block_shared
        self.launched.append(kernel)
        if self.recording:
            self._record(kernel, grid, threads, shared, arguments)
        if not self.paused:
            backwards = len(self.launched) % 2
            failure = self.emulate(
                kernel.encode(), *grid, threads, shared, backwards, arguments, len(arguments)
            )
            assert failure is None, f"{kernel}: {failure.decode()}"

    def _record(self, kernel, grid, threads, shared, arguments):
        uses = {}
        for index, (word,) in enumerate(struct.iter_unpack("=Q", arguments)):
            if word in self._sizes:
                uses.setdefault(word, []).append(8 * index)

        def write(words, data):
            self.recording.write(" ".join(map(str, words)).encode() + b"\n" + data)

        write([kernel, *grid, threads, shared, len(arguments), len(uses)], arguments)
        for pointer, offsets in uses.items():
            size = self._sizes[pointer][0]
            write([size, pointer % 16, len(offsets), *offsets], ctypes.string_at(pointer, size))
