"""One GPU as the CUDA back end uses it: its limits, and launches on its current stream."""

from __future__ import annotations

import functools

import torch

from ..._core import private
from ...errors import BackendError
from ...interface.extension import load_extension
from .plan import Limits

INTERFACE_VERSION = 4  # kInterfaceVersion


class Gpu:
    def __init__(self, index: int) -> None:
        self.index = index
        self.extension = load_extension("_cuda", INTERFACE_VERSION)
        try:
            with torch.cuda.device(index):
                self.limits = Limits(*self.extension.prepare_device(index))
        except RuntimeError as error:
            raise BackendError(f"{error}. {self._remedy(str(error))}") from None

    def _remedy(self, error: str) -> str:
        if "out of memory" in error:
            return "Free some of this GPU's memory"
        version, architectures = self.extension.build_info()
        targets = ", ".join(f"compute_{number // 10}" for number in architectures)
        return (
            f"The extension was built with CUDA {version // 1000}.{version % 1000 // 10} for {targets}; "
            "reinstall haframe_fast with an nvcc that this driver supports, and with this GPU in "
            "TORCH_CUDA_ARCH_LIST"
        )

    def launch(self, kernel: str, grid: tuple[int, int], threads: int, shared: int, arguments: bytes) -> None:
        index = self.index
        launch = index, private.current_stream(index), kernel, *grid, threads, shared, arguments
        if torch.cuda.current_device() == index:
            self.extension.launch(*launch)
        else:
            with torch.cuda.device(index):
                self.extension.launch(*launch)


@functools.cache
def open_gpu(device: torch.device) -> Gpu:
    """For a tensor's device. Raises BackendError where the kernels cannot run on it."""
    if device.type != "cuda":
        raise BackendError(f"it needs tensors on a CUDA device, got {device}")
    if torch.version.hip:
        raise BackendError("it needs an NVIDIA GPU; use backend='reference'")
    load_extension("_cuda", INTERFACE_VERSION)
    if not torch.cuda.is_available():
        raise BackendError("PyTorch finds no CUDA device")
    return Gpu(torch.cuda.current_device() if device.index is None else device.index)
