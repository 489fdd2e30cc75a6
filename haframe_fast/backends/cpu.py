"""The fused CPU kernels of csrc/cpu."""

import torch


def why_not(device: torch.device, dtype: torch.dtype, dense: bool) -> str | None:
    return "the CPU extension is not built"
