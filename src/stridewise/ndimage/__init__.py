"""The filters of `scipy.ndimage`, with its signatures, results and errors, and with gradients."""

__all__: list[str] = []
