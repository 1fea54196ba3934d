"""Reconstruct an image from a sixth of its Fourier coefficients, as an MRI scanner that samples along spokes must.

Filling the missing coefficients with zeros leaves streaks. Gradient descent finds the complex image that agrees with
the measurements and has the least total variation. Usage: python reconstruct_mri.py [PICTURE.png]
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import stridewise as sw

SIZE, SPOKES, NOISE = 128, 20, 0.005
SMOOTHING, STEPS = 0.004, 200

# The row and column of the centre, the two radii, the angle, and the brightness that each ellipse adds.
ELLIPSES = [
    (0.0, 0.0, 0.9, 0.72, 0.0, 1.0),
    (0.02, 0.0, 0.82, 0.64, 0.0, -0.6),
    (-0.1, -0.24, 0.36, 0.12, 0.3, -0.3),
    (-0.1, 0.24, 0.3, 0.1, -0.3, -0.3),
    (0.42, 0.0, 0.16, 0.26, 0.0, 0.25),
    (-0.58, 0.05, 0.07, 0.07, 0.0, 0.4),
    (0.2, 0.42, 0.04, 0.04, 0.0, 0.4),
]
ROWS, COLUMNS = np.mgrid[-1 : 1 : SIZE * 1j, -1 : 1 : SIZE * 1j]


def phantom():
    """Ellipses, with the smooth phase that an uneven magnetic field gives."""
    image = np.zeros((SIZE, SIZE))
    for row, column, height, width, angle, brightness in ELLIPSES:
        offset = (ROWS - row + 1j * (COLUMNS - column)) * np.exp(1j * angle)
        image += brightness * (np.hypot(offset.real / height, offset.imag / width) < 1)
    return (image * np.exp(0.8j * (ROWS + COLUMNS**2))).astype(np.complex64)


def spokes():
    """Which coefficients are measured. The lowest frequency is in the middle."""
    rows, columns = np.mgrid[:SIZE, :SIZE] - SIZE // 2
    angles = np.linspace(0, np.pi, SPOKES, endpoint=False)
    return np.any([abs(rows * np.cos(angle) + columns * np.sin(angle)) <= 0.5 for angle in angles], axis=0)


def spectrum(image):
    return np.fft.fftshift(np.fft.fft2(image, norm="ortho"))


def loss(image, measured, mask):
    misfit = np.sum(abs(mask * spectrum(image) - measured) ** 2)
    variation = np.sum(abs(np.diff(image, axis=0))) + np.sum(abs(np.diff(image, axis=1)))
    return misfit + SMOOTHING * variation


def reconstruct(image, measured, mask):
    gradient, optimizer = sw.jit(sw.grad(loss)), sw.optim.Adam(sw.optim.cosine_decay(0.05, STEPS))
    for _ in range(STEPS):
        image = optimizer.step(image, gradient(image, measured, mask))
    return image


def draw(panels, path):
    figure = Figure(figsize=(2.4 * len(panels), 2.7), layout="constrained")
    for axes, (title, image) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.imshow(abs(image), cmap="gray", vmin=0, vmax=1)
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()
    figure.savefig(path, dpi=80)


def main():
    path = sys.argv[1] if sys.argv[1:] else "reconstruction.png"
    truth, mask = phantom(), spokes()
    real, imag = np.random.default_rng(0).normal(0, NOISE, (2, SIZE, SIZE)).astype(np.float32)
    measured = mask * (spectrum(truth) + real + 1j * imag)
    filled = np.fft.ifft2(np.fft.ifftshift(measured), norm="ortho")

    panels = {"Truth": truth, f"{mask.mean():.0%} of the spectrum": mask}
    for name, image in (("Zeros filled in", filled), ("Reconstructed", reconstruct(filled, measured, mask))):
        title = f"{name}: {np.linalg.norm(image - truth) / np.linalg.norm(truth):.1%} error"
        panels[title] = image
        print(title)
    draw(panels, path)
    print(f"wrote {path}")


if __name__ == "__main__":
    main()
