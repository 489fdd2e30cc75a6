"""Ways to make the back end run each variant of its kernels on a small tree."""

from haframe_fast.backends.cuda import plan as cuda_plan

PACK_ROWS = {"one_row": 1, "four_rows": 4, "streamed": 2}
VARIANTS = list(PACK_ROWS)


def use_variant(name, monkeypatch, tile_classes=12):
    rows = PACK_ROWS[name]
    monkeypatch.setattr(cuda_plan, "PACK_ROWS", {"labels": (rows,), "soft": (1,), "product": (min(rows, 2),)})
    monkeypatch.setattr(cuda_plan, "plan", getattr(cuda_plan.plan, "__wrapped__", cuda_plan.plan))
    if name == "streamed":
        monkeypatch.setattr(cuda_plan, "MAX_COLUMNS", tile_classes)
