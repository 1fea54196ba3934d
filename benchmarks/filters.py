"""Race stridewise.ndimage and stridewise.signal against SciPy, and against OpenCV where it has the filter.

    python benchmarks/filters.py [WORD ...] [--without-scipy]

Only rows whose title holds one of the words run. A result that differs from SciPy's stops the race.
"""

import argparse
import importlib
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
from timing import Run, processor, ratio, take_turns

BORDER = {"borderType": cv2.BORDER_REFLECT}


class Row(NamedTuple):
    function: str
    shape: tuple[int, ...]
    dtype: str
    weights: tuple[int, ...] = ()
    options: dict[str, Any] = {}  # noqa: RUF012
    disk: int = 0  # The radius of a footprint.

    @property
    def title(self) -> str:
        shapes = ["x".join(map(str, shape)) for shape in (self.shape, self.weights) if shape]
        options = [f"{name}={value}" for name, value in self.options.items()] + [f"disk={self.disk}"] * bool(self.disk)
        return " ".join([self.function.partition(".")[2], self.dtype, *shapes, *options])

    def arrays(self) -> list[np.ndarray]:
        rng, dtype = np.random.default_rng(0), np.dtype(self.dtype)
        x = rng.random(self.shape) * (np.iinfo(dtype).max if dtype.kind in "iu" else 1)
        x = x > 0.02 if dtype.kind == "b" else x.astype(dtype)
        w = rng.random(self.weights)
        return [x, (w / np.sum(w)).astype(dtype if dtype.kind in "fc" else float)] if self.weights else [x]

    def keywords(self) -> dict[str, Any]:
        if not self.disk:
            return self.options
        squares = np.square(np.indices([2 * self.disk + 1] * len(self.shape)) - self.disk)
        return {**self.options, "structure" if self.dtype == "bool" else "footprint": sum(squares) <= self.disk**2}


def rows() -> Iterator[Row]:
    photo, volume = (1200, 1600), (60, 200, 200)
    for dtype in "uint8", "uint16", "float32", "float64":
        for sigma in 0.8, 3, 12:
            yield Row("ndimage.gaussian_filter", photo, dtype, options={"sigma": sigma})
        for size in 3, 9, 51:
            yield Row("ndimage.uniform_filter", photo, dtype, options={"size": size})
        for taps in 3, 7, 15:
            yield Row("ndimage.correlate", photo if taps < 15 else (600, 800), dtype, (taps, taps))
        yield Row("ndimage.sobel", photo, dtype)
        yield Row("ndimage.laplace", photo, dtype)
        for size in 3, 9, 51:
            yield Row("ndimage.maximum_filter", photo, dtype, options={"size": size})
        for radius in 1, 3, 10:
            yield Row("ndimage.grey_erosion", photo if radius < 10 else (600, 800), dtype, disk=radius)
        for size in 3, 5, 7, 11, 21, 41:
            yield Row("ndimage.median_filter", (600, 800) if size < 11 else (200, 300), dtype, options={"size": size})
    yield Row("ndimage.gaussian_filter", (*photo, 3), "uint8", options={"sigma": (2, 2, 0)})
    yield Row("ndimage.gaussian_filter", (128, 128), "float32", options={"sigma": 2})
    yield Row("ndimage.gaussian_filter", volume, "float32", options={"sigma": 1.5})
    yield Row("ndimage.gaussian_filter", volume, "int16", options={"sigma": 3})
    yield Row("ndimage.gaussian_gradient_magnitude", volume, "float32", options={"sigma": 1})
    yield Row("ndimage.uniform_filter", volume, "float32", options={"size": 7})
    yield Row("ndimage.convolve", volume, "float32", (3, 3, 3))
    yield Row("ndimage.uniform_filter1d", (2_000_000,), "float64", options={"size": 4801})
    yield Row("ndimage.gaussian_filter1d", (2_000_000,), "float64", options={"sigma": 5})
    yield Row("ndimage.maximum_filter", (*photo, 3), "uint8", options={"size": (5, 5, 1)})
    yield Row("ndimage.maximum_filter", (128, 128), "uint8", options={"size": 3})
    yield Row("ndimage.maximum_filter1d", (2_000_000,), "float64", options={"size": 1001})
    yield Row("ndimage.minimum_filter", volume, "float32", options={"size": 7})
    yield Row("ndimage.white_tophat", photo, "uint8", options={"size": 15})
    yield Row("ndimage.binary_erosion", volume, "bool", disk=2)
    yield Row("ndimage.binary_opening", photo, "bool", options={"iterations": 3})
    yield Row("ndimage.binary_fill_holes", photo, "bool")
    yield Row("ndimage.median_filter", (600, 800, 3), "uint8", options={"size": (3, 3, 1)})
    yield Row("ndimage.median_filter", (1_000_000,), "float64", options={"size": 5})
    yield Row("ndimage.median_filter", (1_000_000,), "float64", options={"size": 101})
    yield Row("ndimage.median_filter", (1_000_000,), "float32", options={"size": 2001})
    yield Row("ndimage.median_filter", (200, 300), "uint16", disk=5)
    yield Row("ndimage.percentile_filter", (200, 300), "float32", options={"percentile": 20, "size": 9})
    for size in 3, 5, 9:
        yield Row("ndimage.median_filter", (30, 60, 60), "uint16", options={"size": size})
    same = {"mode": "same"}
    yield Row("signal.convolve2d", (600, 800), "float64", (5, 5), same)
    yield Row("signal.convolve", (2_000_000,), "float64", (31,))
    yield Row("signal.convolve", (2_000_000,), "float32", (1001,))
    yield Row("signal.correlate", (100_000,), "float64", (100_000,))
    yield Row("signal.oaconvolve", (2_000_000,), "float32", (144_000,))
    yield Row("signal.oaconvolve", (1_000_000,), "complex64", (511,))
    yield Row("signal.fftconvolve", (1, 100_000), "float32", (32, 2001), {"axes": 1})
    yield Row("signal.fftconvolve", photo, "float32", (31, 31), same)
    yield Row("signal.fftconvolve", photo, "float64", (401, 401), same)
    yield Row("signal.fftconvolve", (500, 500), "float32", (500, 500))
    yield Row("signal.fftconvolve", volume, "float32", (31, 63, 63), same)
    yield Row("signal.resample_poly", (2_000_000,), "float32", options={"up": 160, "down": 147})
    yield Row("signal.resample_poly", (1_000_000, 2), "float64", options={"up": 1, "down": 3})


def opencv_run(row: Row, x: np.ndarray, *w: np.ndarray) -> Run | None:
    if x.ndim != 2 and x.shape[2:] != (3,):
        return None
    sigma, size = np.max(row.options.get("sigma", 0)), int(np.max(row.options.get("size", 0)))
    footprint = row.keywords().get("footprint", np.ones((size, size))).astype(np.uint8)
    if row.function == "ndimage.median_filter" and size and (x.dtype == np.uint8 or (size <= 5 and x.itemsize < 8)):
        return partial(cv2.medianBlur, x, size)  # Its border differs.
    return {
        "ndimage.maximum_filter": partial(cv2.dilate, x, footprint, **BORDER),
        "ndimage.grey_erosion": partial(cv2.erode, x, footprint, **BORDER),
        "ndimage.white_tophat": partial(cv2.morphologyEx, x, cv2.MORPH_TOPHAT, footprint, **BORDER),
        "ndimage.gaussian_filter": partial(cv2.GaussianBlur, x, (2 * int(4 * sigma + 0.5) + 1,) * 2, sigma, **BORDER),
        "ndimage.uniform_filter": partial(cv2.blur, x, (size, size), **BORDER),
        "ndimage.correlate": partial(cv2.filter2D, x, -1, *w, **BORDER),
        "ndimage.sobel": partial(cv2.Sobel, x, -1, 1, 0, **BORDER),
        "ndimage.laplace": partial(cv2.Laplacian, x, -1, **BORDER),
    }.get(row.function)


def check(row: Row, got: np.ndarray, want: np.ndarray) -> None:
    limit = {"b": 0, "i": want.ndim, "u": want.ndim}.get(want.dtype.kind)
    limit = 200 * np.finfo(want.dtype).eps * max(1, np.abs(want).max()) if limit is None else limit
    if (got.shape, got.dtype) != (want.shape, want.dtype) or not np.abs(got - 1.0 * want).max() <= limit:
        raise SystemExit(f"{row.title} differs from SciPy's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--without-scipy", action="store_true", help="SciPy takes most of the time")
    chosen = parser.parse_args()

    print(processor())
    speedups: dict[str, list[float]] = {}
    for row in rows():
        if not any(word in row.title for word in chosen.words):
            continue
        (module, name), arrays, keywords = row.function.split("."), row.arrays(), row.keywords()
        runs: dict[str, Any] = {
            package: partial(getattr(importlib.import_module(f"{package}.{module}"), name), *arrays, **keywords)
            for package in (["stridewise"] if chosen.without_scipy else ["stridewise", "scipy"])
        }
        if "scipy" in runs:
            check(row, runs["stridewise"](), runs["scipy"]())
        if run := opencv_run(row, *arrays):
            runs["opencv"] = run
        times = take_turns(runs, rounds=3, seconds=0.02)
        ours = times.pop("stridewise")
        for peer, theirs in times.items():
            speedups.setdefault(peer, []).append(ratio(theirs, ours))
        ratios = "".join(f"{speedups[peer][-1]:9.2f}x {peer}" for peer in times)
        print(f"{row.title:<62}{1e3 * statistics.median(ours):8.3f} ms{ratios}", flush=True)
    for peer, ratios in speedups.items():
        print(f"over {peer}: geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
