"""Ways to make the back end run each variant of its kernels on a small tree."""

from haframe_fast.backends.cuda import plan as cuda_plan
from tests.cuda.host import SMALL_H100

VARIANTS = ["one_row", "two_rows", "four_rows", "streamed"]


def use_variant(name, emulator, monkeypatch, tile_bytes=420):
    """The default tile has room for about a dozen classes."""
    if name == "streamed":
        monkeypatch.setattr(cuda_plan, "MAX_COLUMNS", 0)
        emulator.limits = SMALL_H100._replace(
            block_shared=cuda_plan.HEADER_BYTES + tile_bytes, multiprocessors=2
        )
        return
    wanted = {"one_row": 1, "two_rows": 2, "four_rows": 4}[name]
    # The planner takes the last choice where no other suits.
    choices = {kind: (min(wanted, rows[0]),) for kind, rows in cuda_plan.PACK_ROWS.items()}
    monkeypatch.setattr(cuda_plan, "PACK_ROWS", choices)
    monkeypatch.setattr(cuda_plan, "plan", cuda_plan.plan.__wrapped__)
