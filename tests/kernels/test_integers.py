"""The kernels on 8-bit codes, against plain arithmetic. Scales are powers of two, so only the codes are rounded."""

import numpy as np
import pytest

import stridewise as sw
from stridewise.cli.profile import profile
from stridewise.core.settings import override

import reference

DOTS = ("int8-bytes", "int8-pairs", "int8-blocks")
TYPES = (np.uint8, np.int8)


def codes(rng, shape, dtype):
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


def rounded(values, scale, zero):
    limits = np.iinfo(zero.dtype)
    return np.clip(np.rint(values / scale) + int(zero), limits.min, limits.max).astype(zero.dtype)


def draw_layer(rng):
    """The shapes of x and w, channels first, and the window."""
    rank = rng.integers(1, 4)
    kind = rng.choice(["dense", "pointwise", "picture", "grouped", "depthwise"])
    groups = {"grouped": rng.integers(2, 4), "depthwise": rng.choice([2, 16, 37, 80])}.get(kind, 1)
    inputs, outputs = (1, 1) if kind == "depthwise" else rng.choice([1, 4, 7, 16, 24, 70, 132 // rank], 2)
    inputs = rng.integers(1, 5) if kind == "picture" else inputs
    kernel = [1] * rank if kind == "pointwise" else rng.integers(1, 7 - rank, rank)
    window = {
        "stride": tuple(rng.choice([1, 1, 2, 3], rank).tolist()),
        "dilation": tuple(rng.choice([1, 1, 1, 2, 7 if rank == 1 else 1], rank).tolist()),
        "padding": tuple(map(tuple, (rng.integers(0, 3, (rank, 2)) * rng.integers(2)).tolist())),
        "groups": int(groups),
    }
    size = [
        (k - 1) * d + rng.integers(1, (0, 70, 13, 5)[rank]) for k, d in zip(kernel, window["dilation"], strict=True)
    ]
    return (rng.integers(1, 3), groups * inputs, *size), (groups * outputs, inputs, *kernel), window


def algorithms(y, feeds):
    return [step.algorithm for step in profile([y], feeds, runs=1).steps]


@pytest.mark.parametrize("dot", DOTS)
def test_sums_are_exact(dot):
    rng = np.random.default_rng(0)
    for _ in range(60):
        x_shape, w_shape, window = draw_layer(rng)
        x, w = codes(rng, x_shape, rng.choice(TYPES)), codes(rng, w_shape, rng.choice(TYPES))
        x_zero, w_zero = codes(rng, (), x.dtype), codes(rng, w_shape[: rng.integers(2)], w.dtype)
        centred = w - w_zero.astype(float).reshape(-1, *[1] * (w.ndim - 1))
        expected = reference.conv(x - float(x_zero), centred, **window)
        with override(algorithm=dot):
            first = sw.conv_integer(x, w, x_zero, w_zero, **window)
            last = sw.conv_integer(np.moveaxis(x, 1, -1), w, x_zero, w_zero, channels_last=True, **window)
        assert first.dtype == np.int32
        np.testing.assert_array_equal(first, expected, str((x_shape, w_shape, window)))
        np.testing.assert_array_equal(np.moveaxis(last, -1, 1), expected, str((x_shape, w_shape, window)))


@pytest.mark.parametrize("dot", DOTS)
@pytest.mark.parametrize(("weight", "zero"), [(127, -128), (-128, 0)])
def test_the_largest_codes_do_not_saturate(dot, weight, zero):
    a, b = np.full((7, 33025), 255, np.uint8), np.full((33025, 19), weight, np.int8)
    with override(algorithm=dot):
        assert (sw.matmul_integer(a, b, 0, zero) == 33025 * 255 * (weight - zero)).all()


@pytest.mark.parametrize(
    ("inputs", "size", "tile"),
    [(34, (13, 18), 4), (226, (8, 12), 4), (228, (9, 7), 2), (64, (4, 6), 2), (32, (61, 39), 4)],
)
@pytest.mark.parametrize("dtype", TYPES)
def test_winograd_is_exact(inputs, size, tile, dtype):
    rng, graph = np.random.default_rng(inputs), sw.Graph()
    x, w, zero = codes(rng, (2, inputs, *size), dtype), codes(rng, (70, inputs, 3, 3), np.int8), codes(rng, (), dtype)
    x[0], w[0], w[1] = np.iinfo(dtype).min, -128, 127  # The largest sums that there are.
    feeds = {(node := graph.placeholder("x", x.shape, dtype)): x}
    y = sw.conv_integer(node, graph.constant("w", w), zero, padding=((1, 1), (0, 2)))
    with override(algorithm="int8-pairs"):
        assert f"int8-winograd{tile}-pairs" in algorithms(y, feeds)
    expected = reference.conv(x - float(zero), w, padding=((1, 1), (0, 2)))
    for dot in DOTS:
        with override(algorithm=dot):
            np.testing.assert_array_equal(y.eval(feeds), expected)


def test_a_longer_sum_is_exact_or_refused():
    a, b = np.full(40000, 255, np.uint8), np.full(40000, 255, np.uint8)
    assert sw.matmul_integer(a, b, 254) == 40000 * 255
    with pytest.raises(OverflowError, match="does not fit int32"):
        sw.matmul_integer(a, b)


def test_an_unaligned_array_is_read_where_it_lies():
    rng = np.random.default_rng(1)
    a, b = codes(rng, 1 + 9 * 32, np.uint8)[1:].reshape(9, 32), codes(rng, (32, 5), np.int8)
    np.testing.assert_array_equal(sw.matmul_integer(a, b), a.astype(int) @ b)


@pytest.mark.parametrize("dot", DOTS)
def test_a_layer_rounds_its_own_results(dot):
    rng = np.random.default_rng(2)
    for _ in range(50):
        x_shape, w_shape, window = draw_layer(rng)
        is_transposed, ending = rng.random() < 0.3, rng.choice(["float", "codes", "residual", "rounded residual"])
        plain, ours = (reference.conv_transpose, sw.conv_transpose) if is_transposed else (reference.conv, sw.conv)
        if is_transposed:
            x_shape = (x_shape[0], w_shape[0], *[max(size // 2, 5) for size in x_shape[2:]])
        x, w = codes(rng, x_shape, rng.choice(TYPES)), codes(rng, w_shape, rng.choice(TYPES))
        x_zero, inner_zero, other_zero, y_zero = (codes(rng, (), t) for t in (x.dtype, *rng.choice(TYPES, 3)))
        along = [size if axis == is_transposed else 1 for axis, size in enumerate(w_shape)]
        w_zero = codes(rng, along, w.dtype) if rng.random() < 0.4 else w.dtype.type(128 * (w.dtype == np.uint8))
        w_scale = np.float32(2.0 ** rng.integers(-7, -5, along))
        sums = plain((x - float(x_zero)) / 4, (w - w_zero.astype(float)) * w_scale, **window)
        bias = np.float32(rng.integers(-40, 40, sums.shape[1]))
        expected = sums + bias.reshape(-1, *[1] * (x.ndim - 2))
        scale = 2.0 ** np.ceil(np.log2(np.abs(expected).max() / 200 + 0.1))
        other = codes(rng, expected.shape, other_zero.dtype)

        graph = sw.Graph()
        feeds = {(node := graph.placeholder("x", x.shape, x.dtype)): x}
        weights = sw.dequantize_linear(graph.constant("w", w), w_scale, w_zero)
        y = ours(sw.dequantize_linear(node, 0.25, x_zero), weights, bias, **window)
        if ending == "rounded residual":
            y = sw.dequantize_linear(sw.quantize_linear(y, 2 * scale, inner_zero), 2 * scale, inner_zero)
            expected = (rounded(expected, 2 * scale, inner_zero) - float(inner_zero)) * 2 * scale
        if ending.endswith("residual"):
            feeds[node := graph.placeholder("other", other.shape, other.dtype)] = other
            y, expected = (
                sw.dequantize_linear(node, scale / 2, other_zero) + y,
                expected + (other - float(other_zero)) * scale / 2,
            )
        if rng.random() < 0.5:
            y, expected = np.minimum(sw.relu(y), 50 * scale), np.clip(expected, 0, 50 * scale)
        if ending != "float":
            y, expected = sw.quantize_linear(y, scale, y_zero), rounded(expected, scale, y_zero)
        with override(algorithm=dot):
            np.testing.assert_array_equal(y.eval(feeds), expected, str((x_shape, w_shape, window, ending)))
            used = algorithms(y, feeds)
        assert sum(name.startswith("int8") for name in used) == 1 and "quantize" not in used, used


@pytest.mark.parametrize("dtype", TYPES)
def test_quantising_divides_and_sends_ties_to_even(dtype):
    rng = np.random.default_rng(3)
    for scale in np.float32([*10 ** rng.uniform(-6, 3, 30), 0.1, 2 - 2**-23, 1e-30, 1e30]):
        ties = np.float32(np.arange(-300, 300) + 0.5) * scale
        odd = np.float32([np.inf, -np.inf, 3e38, -3e38, 0])
        x = np.concatenate([odd, ties, np.nextafter(ties, np.float32(0)), odd])[: rng.integers(1100, 1211)]
        zero = codes(rng, (), dtype)
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(q := sw.quantize_linear(x, scale, zero), rounded(x, scale, zero))
        np.testing.assert_array_equal(sw.dequantize_linear(q, scale, zero), (q.astype(np.float32) - zero) * scale)
    assert (sw.quantize_linear(np.full(101, np.nan, np.float32), 1, dtype(9)) == np.iinfo(dtype).min).all()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("channels", [3, 24, 70])
def test_steps_between_codes_stay_in_codes(dtype, channels):
    def steps(a, b):
        a, b = sw.dequantize_linear(a, 0.125, dtype(7)), sw.dequantize_linear(b, 0.0625, dtype(100))
        pooled = sw.max_pool(a, 3, stride=2, padding=1, channels_last=True)
        joined = np.concatenate([sw.upsample(pooled, 2, channels_last=True), b], axis=-1)
        gate = sw.dequantize_linear(sw.quantize_linear(sw.relu(b) / 8, 1 / 128, np.uint8(0)), 1 / 128)
        return [sw.quantize_linear(y, 0.25, np.int8(-3)) for y in (joined, sw.relu(a + b), b * gate)]

    rng, graph = np.random.default_rng(channels), sw.Graph()
    feeds = {
        graph.placeholder(name, (2, 6, 10, channels), dtype): codes(rng, (2, 6, 10, channels), dtype) for name in "ab"
    }
    for y, expected in zip(steps(*feeds), steps(*feeds.values()), strict=True):
        np.testing.assert_array_equal(y.eval(feeds), expected)
        assert set(algorithms(y, feeds)) <= {"int8-greatest", "requantize", "lookup", "copy"}
