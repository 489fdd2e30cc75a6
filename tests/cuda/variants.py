"""Devices on which the planner chooses each variant of the kernels for a small tree."""

from haframe_fast.backends import cuda_plan
from tests.cuda.host import DEVICES, SMALL_H100

VARIANTS = {
    "one_row": DEVICES["sm_90"],  # more multiprocessors than rows
    "two_rows": SMALL_H100._replace(multiprocessors=5, blocks=1),
    "four_rows": SMALL_H100,
    # Room for about a dozen classes.
    "streamed": SMALL_H100._replace(block_shared=cuda_plan.HEADER_BYTES + 330, multiprocessors=4, blocks=1),
}
