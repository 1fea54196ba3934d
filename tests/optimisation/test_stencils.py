"""Formulas that read slices where they lie."""

import numpy as np
import pytest

import stridewise as sw
from stridewise.backends.cpu.native import native


def stencil(u, gain, row):
    middle = (slice(1, -1),) * (u.ndim - 1)
    mirrored = (slice(-2, 0, -1),) * (u.ndim - 1)
    return (u[*middle, :-2] + u[*middle, 2:]) * gain - u[*mirrored, 1:-1] * row


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(130,), (131,), (200_003,), (3, 70_001), (300, 259), (4, 5, 258), (9, 40)])
def test_a_stencil_and_its_gradient_are_exact_on_whole_numbers(shape, dtype, threads, monkeypatch):
    plans, plan = [], native.plan_sliced
    monkeypatch.setattr(native, "plan_sliced", lambda *args: plans.append(args) or plan(*args))
    rng = np.random.default_rng(0)
    args = [np.asarray(rng.integers(-9, 9, size), dtype) for size in (shape, (), shape[-1] - 2)]
    gradient = sw.grad(lambda *args: np.square(stencil(*args)).sum())
    with sw.config(threads=threads):
        np.testing.assert_array_equal(sw.jit(stencil)(*args), stencil(*args), strict=True)
        assert len(plans) == (shape[-1] > 128)
        np.testing.assert_array_equal(sw.jit(gradient)(*args), gradient(*args), strict=True)
