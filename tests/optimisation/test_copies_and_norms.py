"""Copies and sums that are merged, and layer norms that are found, against NumPy."""

import numpy as np
import pytest

import stridewise as sw
from stridewise.cli.profile import profile


def check(f, *shapes, dtype="float32", tolerance=0):
    """The labels of the steps that compute `f`, at two batches, from inputs that native kernels wrote."""
    g, rng = sw.Graph(), np.random.default_rng(0)
    inputs = [g.placeholder(f"x{n}", ("batch", *shape), dtype) for n, shape in enumerate(shapes)]
    outputs = list(f(*(-x for x in inputs)))
    for batch in (1, 37):
        feeds = {x: rng.standard_normal((batch, *x.shape[1:])).astype(dtype) for x in inputs}
        found = g.run(feeds, outputs)
        for y, expected in zip(outputs, f(*(-array for array in feeds.values())), strict=True):
            np.testing.assert_allclose(found[y.name], expected, rtol=0, atol=tolerance, strict=True)
    return [step.label for step in profile(outputs, feeds, runs=1).steps if step.label != "negative"]


def shuffled(*parts):
    x = np.concatenate(parts, -1)
    return x.reshape(*x.shape[:-1], len(parts), x.shape[-1] // len(parts)).swapaxes(-1, -2).reshape(x.shape)


def moved(rng, x, earlier):
    """`x` after one random move of its elements, which leaves the batch alone."""
    axis = int(rng.integers(1, x.ndim))
    size, before = x.shape[axis], (slice(None),) * axis
    match rng.integers(5):
        case 0:
            return x[*before, int(rng.integers(size)) :: int(rng.choice([1, 1, 2, -1]))]
        case 1:
            return x.swapaxes(axis, int(rng.integers(1, x.ndim)))
        case 2:
            first = int(rng.choice([n for n in range(1, size + 1) if size % n == 0]))
            return x.reshape(*x.shape[:axis], first, size // first, *x.shape[axis + 1 :])
        case 3:
            return x.reshape(*x.shape[:axis], int(np.prod(x.shape[axis:])))
    fitting = [y for y in earlier if y.ndim == x.ndim and y.shape[1:] == x.shape[1:]]
    return np.concatenate([x, fitting[rng.integers(len(fitting))]], axis)


@pytest.mark.parametrize("seed", range(60))
def test_any_chain_of_moves(seed):
    def chain(*values):
        rng, values = np.random.default_rng(seed), list(values)
        for _ in range(7):
            values.append(moved(rng, values[-1], values))
        return values[-1] * 2, values[rng.integers(2, len(values))] * 3

    shape = (4, 6, 12) if seed % 3 else (30, 20, 12)
    check(chain, shape, shape, dtype=["float32", "float64"][seed % 2])


def test_half_of_a_channel_shuffle_is_never_written():
    def blocks(a, b, c):
        x = shuffled(a, b)
        return x[..., 10:] * 2, shuffled(x[..., :10], c) * 2

    assert sorted(check(blocks, *[(5, 10)] * 3)) == ["multiply", "multiply", "pick", "pick"]


def test_a_concatenation_reads_past_its_slices():
    assert check(lambda a, b: [np.concatenate([a[:, 3:], b, a[:, :3]], 1)], (8, 5), (2, 5)) == ["pick"]


def test_heads_are_split_and_transposed_in_one_copy():
    def heads(x):
        return [x.reshape(-1, 100, 3, 4, 8)[:, :, n].swapaxes(1, 2) for n in range(3)]

    assert check(heads, (100, 96)) == ["slice+transpose"] * 3


def test_a_roll_and_a_cut_into_windows_are_one_gather():
    def shifted_windows(x):
        windows = np.roll(x, (-2, -1), (1, 2)).reshape(-1, 3, 4, 2, 4, 16).swapaxes(2, 3).reshape(-1, 16, 16)
        mixed = windows @ np.eye(16, dtype=np.float32)[::-1]
        return [np.roll(mixed.reshape(-1, 3, 2, 4, 4, 16).swapaxes(2, 3).reshape(x.shape), (2, 1), (1, 2)) + x]

    assert check(shifted_windows, (12, 8, 16)) == ["gather", "matmul", "gather", "add"]


@pytest.mark.parametrize("seed", range(30))
def test_any_chain_of_moves_of_whole_vectors(seed):
    def chain(x):
        rng, values = np.random.default_rng(seed), [x]
        for _ in range(6):
            y, axis = values[-1], int(rng.integers(1, 3))
            forms = [np.roll(y, 2, axis), np.flip(y, axis), y.swapaxes(1, 2), y[:, 1:], np.concatenate([y, y], axis)]
            forms.append(y.reshape(-1, y.shape[2], y.shape[1], 16))
            values.append(forms[rng.integers(len(forms))])
        return values[-1] * 2, values[rng.integers(1, len(values))] * 3

    check(chain, (9, 8, 16))


def spelled_out(x, axis=-1, other_axis=-1, eps=1e-3, square=np.square):
    centred = x - x.mean(axis, keepdims=True)
    return centred / np.sqrt(eps + square(centred).mean(other_axis, keepdims=True))


@pytest.mark.parametrize("square", [np.square, lambda u: u * u, lambda u: u**2])
@pytest.mark.parametrize("axis", [-1, 1, (1, 2)])
def test_a_spelled_out_layer_norm_is_one_step_with_its_scale(axis, square):
    gain = np.linspace(-1, 2, 70, dtype=np.float32)
    found = check(lambda x: [spelled_out(x, axis, axis, square=square) * gain + 1], (130, 70), tolerance=1e-5)
    assert found == ["layer_norm+multiply+add"]


@pytest.mark.parametrize("change", [{"other_axis": 1}, {"eps": -1e-3}, {"square": np.abs}, {"square": lambda u: u**4}])
def test_what_only_resembles_a_layer_norm_stays(change):
    assert not any("norm" in label for label in check(lambda x: [spelled_out(x, **change)], (9, 20), tolerance=1e-5))


@pytest.mark.parametrize("exponent", [2, 3, 4, 0.5, -0.5, -1, -2])
def test_a_common_power_joins_a_formula(exponent):
    (label,) = check(lambda x: [(np.tanh(x) + 2) ** exponent / 8], (50,), tolerance=1e-5)
    assert "power" not in label


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("axes", [0, 1, 2, 3, (1, 2), (0, 2), (1, 3), None])
def test_products_are_summed_without_being_stored(axes, dtype):
    def sums(a, b):
        return np.sum(a * b, axes), np.mean(np.square(b), axes, keepdims=True)

    assert check(sums, (5, 3, 37), (5, 3, 37), dtype=dtype, tolerance=1e-4) == ["multiply+sum", "multiply+mean"]


def test_a_product_stays_if_it_broadcasts_is_read_again_or_ends_a_longer_formula():
    assert check(lambda a, b: [np.sum(a * b, 1), a, b], (4, 6), (4, 1), tolerance=1e-5) == ["multiply", "sum"]
    assert check(lambda a: [np.sum(y := a * a, 1), y, a], (4, 6), tolerance=1e-5) == ["multiply", "sum"]
    assert check(lambda a, b: [np.sum(abs(a) * abs(b), 1)], (4, 6), (4, 6), tolerance=1e-5)[-1] == "sum"


@pytest.mark.parametrize("window", [{"kernel": 2}, {"kernel": 3, "stride": 2, "padding": 1, "channels_last": True}])
def test_a_relu_gradient_is_taken_before_unpooling(window):
    def loss(x):
        return np.sum(np.sin(sw.max_pool(sw.relu(x), **window)))

    x, g = np.random.default_rng(0).integers(-6, 3, (2, 9, 8, 10)).astype(np.float32), sw.Graph()
    x[0, 2, 3, 4] = np.nan
    fed = g.placeholder("x", x.shape)
    (gradient,) = g.gradients(loss(fed), [fed])
    np.testing.assert_allclose(gradient.eval({fed: x}), sw.grad(loss)(x), atol=1e-6)
    assert profile([gradient], {fed: x}, runs=1).steps[-1].label == "max_unpool"
