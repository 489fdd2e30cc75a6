"""torchvision's models, whose classifier has one of a few names."""

from __future__ import annotations

from typing import Any

from torch import nn

from .library import Library, auxiliary_heads, comes_from, last_layer

HEADS = ("fc", "classifier", "head", "heads")


class Torchvision(Library):
    def recognises(self, model: nn.Module) -> bool:
        # The folder also holds blocks and backbones. A whole model is not built of numbered parts.
        return comes_from(model, "torchvision.models") and not isinstance(model, nn.Sequential)

    def heads(self, model: Any, num_classes: int) -> list[str]:
        if comes_from(model, "torchvision.models.detection"):
            raise ValueError(
                f"{type(model).__name__} is a detector, which computes its own losses: "
                "replace_head serves classification models"
            )
        if type(model).__name__ == "LRASPP":  # it adds the logits of two
            return ["classifier.high_classifier", "classifier.low_classifier"]
        main = [last_layer(model, name) for name, _ in model.named_children() if name in HEADS]
        return main + auxiliary_heads(model) if main else []
