"""What `fit` returns."""

from typing import Any

from stridewise.storage.files import FilePath

VALIDATION_PREFIX = "val_"


class History(dict[str, list[float]]):
    """What `Graph.fit` returns: a dict of lists with one value for each epoch.

    The keys are "loss" and the metrics' names, and the same with "val_" in front for the validation data.
    """

    def plot(self, path: FilePath | None = None) -> Any:
        """Draw the curves, a panel for each quantity, and return the Matplotlib figure. With `path`, save it there."""
        if not self:
            raise ValueError("plot: the history is empty, since no epoch has ended")
        try:
            from matplotlib import figure, ticker
        except ImportError as error:
            raise ImportError("plot needs Matplotlib: pip install 'stridewise[plot]'") from error
        make: Any = figure.Figure
        if path is None:
            from matplotlib import pyplot

            make = pyplot.figure  # So that pyplot.show() and notebooks show it.
        names = [name for name in self if not any(name == VALIDATION_PREFIX + other for other in self)]
        picture = make(figsize=(4.8 * len(names), 3.6), layout="constrained")
        for axes, name in zip(picture.subplots(1, len(names), squeeze=False)[0], names, strict=True):
            for label, key in (("training", name), ("validation", VALIDATION_PREFIX + name)):
                if values := self.get(key):
                    axes.plot(range(1, len(values) + 1), values, marker="o" if len(values) < 40 else "", label=label)
            axes.set_xlabel("epoch")
            axes.set_ylabel(name, parse_math=False)
            axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
            axes.grid(alpha=0.3)
            axes.legend()
        if path is not None:
            picture.savefig(path, dpi=120)
        return picture
