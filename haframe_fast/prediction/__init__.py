"""Predictions that use the taxonomy. Each takes about O(K) time and memory a row.

All take `logits` of shape (..., K), a tensor or a NumPy array, from a frame or any other classifier.
For probabilities, pass their logarithm. A class whose logit is -inf is never predicted.
`class_dim=1` takes (N, K, H, W), and puts a result's last dimension there too, as `torch.topk` does.
"""

from .calibration import Calibration, calibrate
from .nodes import back_off, node_probabilities, restrict
from .ranking import expected_distance, rerank, top_k
from .result import Prediction
from .temperature import fit_temperature

__all__ = [
    "Calibration",
    "Prediction",
    "back_off",
    "calibrate",
    "expected_distance",
    "fit_temperature",
    "node_probabilities",
    "rerank",
    "restrict",
    "top_k",
]
