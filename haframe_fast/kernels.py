"""Makes the Triton kernels importable as `haframe_fast.kernels.*`, installed or in a checkout.

A checkout keeps them in its top-level kernels/. That folder has no __init__.py, or it would shadow
Hugging Face's `kernels`, and an editable install cannot map a folder without one.
"""

from pathlib import Path

_installed = Path(__file__).with_suffix("")
__path__ = [str(_installed if _installed.is_dir() else Path(__file__).parents[1] / "kernels")]
