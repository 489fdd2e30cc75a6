"""A `FrameLinear` in a `state_dict`, where its weights and its frame mean nothing without each other."""

from __future__ import annotations

from typing import Any

import torch

from ..frame.checkpoints import load_is_failing

FRAME_KEY = "criterion.frame._extra_state"


def add_guard(layer: Any, state_dict: dict[str, Any], prefix: str) -> None:
    """Add a Linear's key with a shape that no Linear has, so that none loads this state at any `strict`."""
    like = layer.feature_weight
    state_dict[f"{prefix}weight"] = torch.zeros((), dtype=like.dtype, device=like.device)


def take_guard(state_dict: dict[str, Any], prefix: str) -> None:
    """Take that key out of torch's copy of a state, and refuse a state that is not a whole layer's."""
    if getattr(state_dict.get(f"{prefix}weight"), "ndim", 0):
        raise RuntimeError(
            f"{prefix}weight in the state_dict is that of a plain Linear: load it into one, and then "
            "call FrameLinear.from_linear(linear, frame)"
        )
    is_a_layers = f"{prefix}weight" in state_dict and f"{prefix}feature_weight" in state_dict
    if is_a_layers and prefix + FRAME_KEY not in state_dict:
        raise RuntimeError(
            f"{prefix}{FRAME_KEY} was taken out of the state_dict, and the weights mean nothing without "
            f"that frame: keep it, or take out all keys under {prefix!r} to start the layer afresh"
        )
    state_dict.pop(f"{prefix}weight", None)


def may_load(
    layer: Any, state_dict: dict[str, Any], prefix: str, wrong_keys: list[str], error_msgs: list[str]
) -> bool:
    """Whether to load the parameters. With another frame, they and it are loaded together or not at all.

    The frame's turn comes later, and it stays as it is once `error_msgs` holds anything.
    """
    if not layer.frame._is_replaced_by(state_dict.get(prefix + FRAME_KEY)):
        return True
    own = dict(layer.named_parameters(prefix[:-1])) | dict(layer.named_buffers(prefix[:-1]))
    causes = []
    for key, values in own.items():
        if key not in state_dict:
            if key != f"{prefix}criterion.weight":  # class weights fit any frame
                causes.append(f"{key} is missing")
        elif (shape := getattr(state_dict[key], "shape", None)) != values.shape:
            causes.append(f"size mismatch for {key}: {shape} in the checkpoint, {values.shape} in the model")
    stored = {key for key in state_dict if key.startswith(prefix)} - {prefix + FRAME_KEY}
    wrong_keys = wrong_keys + sorted(stored ^ own.keys())
    if not causes and not load_is_failing(wrong_keys, error_msgs):
        return True
    if not causes:
        causes.append(f"the load failed on the keys {wrong_keys[:3]}" if wrong_keys else "the load failed")
    error_msgs.append(f"The FrameLinear keeps its own weights and frame, since {'; '.join(causes)}.")
    return False
