"""Epilogues that run in a tile's own store, and their near misses, on each kind of convolution."""

import numpy as np
import pytest
from scipy import special

import stridewise as sw
from stridewise.backends.cpu.lowerings import fused
from stridewise.core.settings import override

# Of the convolution's result, an array like it, and two variables of one element.
EPILOGUES = {
    "relu": lambda y, r, a, b: sw.relu(y),
    "clip": lambda y, r, a, b: np.clip(y, -0.5, 2),
    "crossed bounds": lambda y, r, a, b: np.maximum(np.minimum(y, -1), 1),
    "hard sigmoid": lambda y, r, a, b: np.clip(y * 0.2 + 0.5, 0, 1) - 1,
    "hard swish": lambda y, r, a, b: sw.hard_swish(y),
    "scaled hard swish": lambda y, r, a, b: y * np.clip(y + 3, 0, 6) / 6 * a + b,
    "negated relu": lambda y, r, a, b: np.minimum(sw.relu(y) * a, b),
    "scaled first": lambda y, r, a, b: 0.5 * y * np.clip(y, -1, 1),
    "residual": lambda y, r, a, b: r + y,
    "residual hard swish": lambda y, r, a, b: sw.hard_swish(y + r),
    "residual after": lambda y, r, a, b: sw.relu(y) + r,
    "residual in the clamp only": lambda y, r, a, b: sw.relu(y + r) * y,
    "clipped product": lambda y, r, a, b: np.minimum(sw.hard_swish(y), 1),
    "two clamps": lambda y, r, a, b: sw.relu(y) * np.clip(y, -1, 1),
    "cube": lambda y, r, a, b: y * y * y,
    "times zero": lambda y, r, a, b: sw.relu(y) * (a - a),
    "silu": lambda y, r, a, b: sw.silu(y),
    "scaled silu": lambda y, r, a, b: y * sw.sigmoid(y * a) * a + b,
    "gelu": lambda y, r, a, b: sw.gelu(y),
    "spelled gelu": lambda y, r, a, b: y * (sw.erf(y / 2**0.5) + 1) * 0.5,
    "mirrored gelu": lambda y, r, a, b: y * (sw.erf(y * a) + 1) * b,
    "sigmoid": lambda y, r, a, b: sw.sigmoid(y),
    "shifted silu": lambda y, r, a, b: y * sw.sigmoid(y + 1),
    "erf product": lambda y, r, a, b: y * sw.erf(y),
    "clipped silu": lambda y, r, a, b: y * np.minimum(sw.sigmoid(y), 0.6),
    "sigmoid and erf": lambda y, r, a, b: sw.sigmoid(y) * (sw.erf(y) + 1),
    "sigmoid of a sigmoid": lambda y, r, a, b: y * sw.sigmoid(sw.sigmoid(y)),
    "residual silu": lambda y, r, a, b: sw.silu(y + r),
    "constant beta": lambda y, r, a, b: y * sw.sigmoid(y * -1.702) * a + b,
    "rescaled clip": lambda y, r, a, b: (np.clip(y * -2, -1, 3) * -0.5 + 1) * a + b - 2,
    "shift before a variable": lambda y, r, a, b: (sw.hard_swish(y) + 1) * a,
    "clip after a variable": lambda y, r, a, b: sw.relu(sw.hard_swish(y) * a + 1),
    "broadcast residual": lambda y, r, a, b: sw.relu(y + r[:1] * 2),
    "from a number": lambda y, r, a, b: b - sw.relu(y),
}

# The op, the shape of its weights, and its options. The image has 16 channels, or as many as the weights take.
LAYERS = {
    "pointwise": (sw.conv, (24, 16, 1, 1), {}),
    "ragged": (sw.conv, (11, 16, 3, 3), {"stride": 2}),
    "deep": (sw.conv, (16, 600, 1, 1), {}),
    "deep and ragged": (sw.conv, (33, 600, 1, 1), {}),
    "along the row": (sw.conv, (3, 2, 3, 3), {"padding": 1}),
    "fft": (sw.conv, (2, 1, 5, 5), {"groups": 2, "padding": 2}),
    "winograd": (sw.conv, (32, 32, 3, 3), {"padding": 1}),
    "grouped": (sw.conv, (16, 2, 3, 3), {"groups": 8}),
    "depthwise": (sw.conv, (20, 1, 3, 3), {"groups": 20, "padding": 1}),
    "wide depthwise": (sw.conv, (16, 1, 7, 7), {"groups": 16}),
    "ragged wide depthwise": (sw.conv, (35, 1, 3, 5), {"groups": 35, "padding": 2, "stride": (1, 2)}),
    "transposed": (sw.conv_transpose, (16, 16, 1, 2), {"stride": 2}),
}

# These would not be chosen for so small an image.
FORCED = {"along the row": "direct-rows", "fft": "fft", "ragged wide depthwise": "depthwise-ring"}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("layer", LAYERS)
def test_an_epilogue_gives_what_separate_calls_give(layer, channels_last, dtype):
    rng, (op, shape, options) = np.random.default_rng(0), LAYERS[layer]
    channels = shape[0] if op is sw.conv_transpose else shape[1] * options.get("groups", 1)
    image = rng.standard_normal((2, 12, 13, channels) if channels_last else (2, channels, 12, 13)).astype(dtype)
    if layer != "fft":  # A NaN would hand the layer over to direct summation.
        image.flat[100] = np.nan
    w = (rng.standard_normal(shape) * 3 / np.sqrt(np.prod(shape[1:]))).astype(dtype)
    plain = op(image, w, channels_last=channels_last, **options)
    residual, numbers = rng.standard_normal(plain.shape).astype(dtype), np.array([[-1.5], [-0.25]], dtype)
    for name, epilogue in EPILOGUES.items():
        g = sw.Graph()
        y = op(g.placeholder("x", image.shape, dtype), w, channels_last=channels_last, **options)
        operands = g.placeholder("r", plain.shape, dtype), g.variable("a", numbers[0]), g.variable("b", numbers[1])
        with override(algorithm=FORCED.get(layer, "")):
            got = epilogue(y, *operands).eval({"x": image, "r": residual})
        expected = epilogue(plain, residual, *numbers)
        tolerance = (2e-5 if dtype == "float32" else 1e-12) * max(np.nanmax(abs(expected)), np.nanmax(abs(plain)))
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize(("activation", "function"), [(sw.silu, special.expit), (sw.gelu, special.ndtr)])
def test_silu_and_gelu_are_right_to_a_part_in_a_million_of_their_input(activation, function):
    sizes = np.concatenate([np.linspace(0, 20, 20001), np.geomspace(1e-30, 3e38, 1000), [np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32).reshape(1, 1, -1)
    g = sw.Graph()
    y = activation(sw.conv(g.placeholder("x", x.shape), np.ones((1, 1, 1), np.float32)))
    got = y.eval({"x": x})
    with np.errstate(invalid="ignore"):
        expected = x * function(x.astype(np.float64))
    finite = np.isfinite(x)
    np.testing.assert_array_equal(got[~finite], expected[~finite])
    assert np.all(abs(got[finite] - expected[finite]) <= 1e-6 * abs(x[finite].astype(np.float64)))
    assert np.all(abs((4 * y).eval({"x": x})[finite & (x < -100)]) < 1e-30)


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("depth", [200, 900])
def test_a_long_sum_is_not_rounded_at_the_size_of_its_bias(depth, rows):
    x, w = np.ones((rows, depth), np.float32), np.full((depth, 80), 0.01, np.float32)
    bias = np.full(80, 1e6, np.float32)
    for got in (sw.jit(lambda x: x @ w + bias)(x), sw.conv(x[None], w.T[..., None], bias, channels_last=True)):
        np.testing.assert_allclose(got, 1e6 + depth / 100, rtol=2e-7)


@pytest.mark.parametrize("activation", [sw.silu, sw.gelu, sw.hard_swish])
@pytest.mark.parametrize("shape", [(75, 24, 1, 1), (75, 1, 5, 5), (75, 1, 3, 3)])
def test_threads_change_no_bit_of_an_activation(activation, shape):
    rng, groups = np.random.default_rng(0), 75 if shape[1] == 1 else 1
    x, w = rng.standard_normal((1, 29, 23, groups * shape[1]), np.float32), rng.standard_normal(shape, np.float32)
    layer, results = sw.jit(lambda x: activation(sw.conv(x, w, groups=groups, channels_last=True))), set()
    for threads in (1, 2, 7, 64):
        with sw.config(threads=threads):
            results.add(layer(x).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize(
    ("name", "function"),
    [
        *((name, "clamp") for name in ("relu", "hard sigmoid", "scaled hard swish", "residual hard swish")),
        *(("silu", "sigmoid"), ("constant beta", "sigmoid"), ("gelu", "normal_cdf"), ("spelled gelu", "normal_cdf")),
        *((name, None) for name in ("residual after", "cube", "shifted silu", "residual silu")),
    ],
)
@pytest.mark.parametrize("exact", [False, True])
def test_which_epilogues_run_as_activations(name, function, exact, monkeypatch):
    found, recognise = [], fused.as_activation
    monkeypatch.setattr(fused, "as_activation", lambda *given: found.append(recognise(*given)) or found[-1])
    g, x, one = sw.Graph(), np.ones((1, 8, 5), np.float32), np.ones(1, np.float32)
    y = sw.conv(g.placeholder("x", x.shape), np.ones((8, 8, 1), np.float32))
    z = EPILOGUES[name](y, g.placeholder("r", x.shape), g.variable("a", one), g.variable("b", one))
    with sw.config(exact=exact):
        z.eval({"x": x, "r": x})
    assert {each and each.function for each in found} == (set() if exact else {function})


@pytest.mark.parametrize("factors", [(1e30, 1e30), (1e-30, 1e-30), (200.0,) * 17])
def test_factors_that_would_overflow_together_are_not_merged(factors):
    x = np.full((1, 1, 4), 1e30 if factors[0] < 1 else 1e-30, np.float32)

    def scaled(y):
        for factor in factors:
            y = sw.relu(y) * factor
        return y

    got = sw.jit(lambda x: scaled(sw.conv(x, np.ones((1, 1, 1), np.float32))))(x)
    np.testing.assert_allclose(got, scaled(x), rtol=1e-5)
