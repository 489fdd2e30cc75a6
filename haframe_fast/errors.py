"""The package's own errors and warnings."""


class TaxonomyError(ValueError):
    """A taxonomy, or the file that should hold one, cannot be used as it is."""


class FrameError(ValueError):
    """No frame exists for these settings, or a stored frame cannot be read."""


class BackendError(RuntimeError):
    """The back end that was asked for cannot run this call."""


class TaxonomyWarning(UserWarning):
    """A file was read in a way that its content does not prove. The message names the option that does."""


class SlowPathWarning(UserWarning):
    """``backend="auto"`` found no fused kernel and runs plain PyTorch."""
