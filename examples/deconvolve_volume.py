"""Sharpen a simulated microscope's 3-D stack, whose point-spread function is not known beforehand.

The function is a narrow Gaussian inside a wide one. Gradients by their widths fit it to a stack of beads. Gradients of
the same likelihood by the image then undo the blur of the specimen. Usage: python deconvolve_volume.py [PICTURE.png]
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import stridewise as sw
from stridewise import ndimage

SHAPE, RADIUS, DARK_COUNT = (40, 96, 96), 12, 2
FITTING_STEPS, SHARPENING_STEPS = 150, 200

# The logarithms of the widths along z, y and x, and the logit of the halo's share of the light.
TRUE_OPTICS = {"core": np.log([2.4, 1.2, 1.5]), "halo": np.log([5.0, 3.5, 3.5]), "share": np.array(-1.0)}
FIRST_GUESS = {"core": np.zeros(3), "halo": np.ones(3), "share": np.array(0.0)}


def blurred(volume, optics):
    core, halo = (ndimage.gaussian_filter(volume, np.exp(optics[part]), radius=RADIUS) for part in ("core", "halo"))
    return core + sw.sigmoid(optics["share"]).astype(volume.dtype) * (halo - core) + DARK_COUNT


def misfit(volume, optics, counts):
    """The negative log-likelihood of the photon counts, but for a constant."""
    expected = blurred(volume, optics)
    return np.sum(expected - counts * np.log(expected))


def beads(rng):
    """Points of known place and brightness."""
    volume = np.zeros(SHAPE, np.float32)
    volume[tuple(rng.integers(size, size=20) for size in SHAPE)] = 50_000
    return volume


def specimen(rng):
    """Hollow cells among winding fibres."""
    volume, cells = np.zeros(SHAPE, np.float32), np.moveaxis(np.indices(SHAPE), 0, -1)
    for centre, radius in ((20, 28, 30), 11), ((20, 48, 68), 8), ((18, 72, 34), 6):
        volume += 1000 * np.exp(-((np.linalg.norm(cells - centre, axis=-1) - radius) ** 2))
    for _ in range(8):
        turns = ndimage.gaussian_filter1d(rng.standard_normal((500, 3)), 40, axis=0) * (0.3, 1, 1)
        path = np.cumsum(turns / np.linalg.norm(turns, axis=1, keepdims=True) / 3, axis=0) + rng.random(3) * SHAPE
        volume[tuple((path.astype(int) % SHAPE).T)] = 3000
    return ndimage.gaussian_filter(volume, 0.6)


def fit_optics(points, counts):
    gradient, optics = sw.jit(sw.grad(misfit, argnums=1)), FIRST_GUESS
    optimizer = sw.optim.Adam(sw.optim.cosine_decay(0.1, FITTING_STEPS))
    for _ in range(FITTING_STEPS):
        optics = optimizer.step(optics, gradient(points, optics, counts))
    return optics


def sharpen(counts, optics):
    """Richardson and Lucy's method, which is gradient descent with each voxel's own value as its step size."""
    gradient, volume = sw.jit(sw.grad(misfit)), np.full(SHAPE, counts.mean())
    for _ in range(SHARPENING_STEPS):
        volume = volume * (1 - gradient(volume, optics, counts))
    return volume


def draw(panels, path):
    figure = Figure(figsize=(2.8 * len(panels), 4.3), layout="constrained")
    columns = figure.subplots(2, len(panels), height_ratios=(SHAPE[1], SHAPE[0])).T
    for (above, beside), (title, volume) in zip(columns, panels.items(), strict=True):
        for axes, view in (above, volume.max(axis=0)), (beside, volume[:, SHAPE[1] // 3]):
            axes.imshow(view, cmap="magma", vmin=0, vmax=np.quantile(volume, 0.999))
            axes.set_axis_off()
        above.set_title(title, fontsize=10)
    figure.supxlabel("Above: the brightest voxel along z. Below: one slice in z and x.", fontsize=9)
    figure.savefig(path, dpi=80)


def main():
    path, rng = sys.argv[1] if sys.argv[1:] else "deconvolution.png", np.random.default_rng(0)
    points, truth = beads(rng), specimen(rng)
    calibration, counts = (rng.poisson(blurred(volume, TRUE_OPTICS)).astype(np.float32) for volume in (points, truth))

    optics = fit_optics(points, calibration)
    for part in "core", "halo":
        print(f"widths of the {part}: fitted {np.exp(optics[part]).round(2)}, true {np.exp(TRUE_OPTICS[part])}")
    panels = {"Specimen": truth}
    for name, volume in ("Measured", counts), ("Deconvolved", sharpen(counts, optics)):
        title = f"{name}: {np.linalg.norm(volume - truth) / np.linalg.norm(truth):.0%} error"
        panels[title] = volume
        print(title)
    draw(panels, path)
    print(f"wrote {path}")


if __name__ == "__main__":
    main()
