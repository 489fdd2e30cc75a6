"""timm's models, which name their classifier themselves."""

from __future__ import annotations

from typing import Any

from torch import nn

from .library import Library, auxiliary_heads, in_label_order, last_layer


class Timm(Library):
    def recognises(self, model: nn.Module) -> bool:
        return hasattr(type(model), "get_classifier") and hasattr(type(model), "reset_classifier")

    def heads(self, model: Any, num_classes: int) -> list[str]:
        if model.num_classes == 0:
            raise ValueError(
                f"the last Linear lies in a {type(model).__name__} with num_classes=0, which is no "
                "classifier: choose yours with name="
            )
        found = model.get_classifier()
        parts = []
        for part in found if isinstance(found, tuple) else [found]:  # a distilled model has two
            parts += list(part) if isinstance(part, nn.ModuleList) else [part]  # one for each branch
        modules = dict(model.named_modules())
        names = {id(module): name for name, module in modules.items()}
        heads = []
        for head in (last_layer(model, names[id(part)]) for part in parts if id(part) in names):
            twin = head.replace("head_dist", "head")  # where one module holds both
            heads += [twin, head] if twin in modules else [head]
        return list(dict.fromkeys(heads + auxiliary_heads(model))) if heads else []

    def lacks_heads(self, model: Any) -> bool:
        return model.num_classes == 0 or isinstance(model.get_classifier(), nn.Identity)

    def add_heads(self, model: Any, num_classes: int) -> None:
        pooling = getattr(getattr(model, "global_pool", None), "pool_type", None)
        if pooling is None:
            model.reset_classifier(num_classes)
        else:  # older releases would go back to the average
            model.reset_classifier(num_classes, pooling)

    def class_names(self, model: Any) -> list[str] | None:
        names = getattr(model, "pretrained_cfg", {}).get("label_names")
        return in_label_order(names) if isinstance(names, dict) else names

    def update(self, model: Any, names: list[str]) -> None:
        model.num_classes = len(names)
        if hasattr(model, "pretrained_cfg"):
            stale = ("label_descriptions", "label_offset")
            settings = {key: value for key, value in model.pretrained_cfg.items() if key not in stale}
            settings.update(num_classes=len(names), label_names=names)
            model.pretrained_cfg = model.default_cfg = settings
