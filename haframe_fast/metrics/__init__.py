"""Hierarchical metrics, on tensors or NumPy arrays. None of them makes a K x K matrix.

For a `target` of labels with shape (...), `predictions` is one of:

- scores (..., K), such as logits or probabilities, where greater is better;
- predicted labels (...);
- ranked labels (..., n), best first;
- a `Prediction` from `haframe_fast.prediction`.

Rows whose target is `ignore_index` are left out, and with no rows to count a metric is NaN.
`class_dim=1` takes scores as (N, K, H, W). A `k` above the number of classes is clamped.
"""

from .accuracy import level_accuracy as level_accuracy
from .accuracy import top_k_accuracy as top_k_accuracy
from .answers import calibration_curve as calibration_curve
from .answers import coverage as coverage
from .answers import specificity as specificity
from .curve import Curve as Curve
from .curve import back_off_curve as back_off_curve
from .distance import distance_at_k as distance_at_k
from .distance import mistake_severity as mistake_severity
from .distance import summary as summary
from .overlap import hierarchical_f1 as hierarchical_f1
from .overlap import hierarchical_precision as hierarchical_precision
from .overlap import hierarchical_recall as hierarchical_recall
