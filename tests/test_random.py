"""The distributions of seeded random arrays. Their records check the values, the gradients and the export."""

import numpy as np
import pytest
from scipy import stats

import stridewise as sw


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("draw", "law"), [(sw.random_uniform, stats.uniform(2, 3)), (sw.random_normal, stats.norm(2, 5))]
)
def test_draws_follow_their_law_and_are_independent(draw, law, dtype):
    first, second = (draw(50_000, (1, step), 2, 5, dtype=dtype) for step in (0, 1))
    assert first.dtype == dtype
    assert stats.kstest(first, law.cdf).pvalue > 0.001
    assert np.abs(np.corrcoef([first[1:], first[:-1], second[1:]]) - np.eye(3)).max() < 0.02


def test_an_unknown_size_needs_a_node():
    x = sw.Graph().placeholder("x", (None, 2))
    with pytest.raises(TypeError, match="like="):
        sw.random_normal(x.shape, 0)
    noise = sw.random_normal(x.shape, 0, like=x)
    np.testing.assert_allclose(noise.eval({"x": np.zeros((3, 2))}), sw.random_normal((3, 2), 0), rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "match"),
    [({"shape": -1}, "at least 0"), ({"seed": 0.5}, "seed must hold integers"), ({"dtype": int}, "float type")],
)
def test_bad_arguments_are_named(options, match):
    with pytest.raises((TypeError, ValueError), match=f"random_uniform: .*{match}"):
        sw.random_uniform(**{"shape": 3, "seed": 0, **options})
