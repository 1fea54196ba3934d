"""What the audit's recipes do not draw, against PyTorch."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.dialects import torch as F

torch = pytest.importorskip("torch")
RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 4, 7, 9))


def tensors(value):
    if isinstance(value, list | tuple):
        return type(value)(map(tensors, value))
    return torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_nearest_rounds_as_pytorch_does(dtype):
    strays = 0
    for cells, outputs in itertools.product([2, 14, 26, 30], range(1, 48)):
        x = np.arange(cells, dtype=dtype)[None, None]
        y = F.interpolate(x, outputs)
        assert_array_equal(y, torch.nn.functional.interpolate(tensors(x), outputs).numpy(), strict=True)
        strays += not np.array_equal(y[0, 0], np.arange(outputs) * cells // outputs)
    assert strays


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("dtype", ["float64", "uint8"])
def test_interpolate_takes_unknown_sizes(mode, dtype):
    graph, x = sw.Graph(), abs(X * 50).astype(dtype)
    y = F.interpolate(graph.placeholder("x", (None, 4, None, None), dtype), scale_factor=(2, 0.7), mode=mode)
    assert_allclose(y.eval({"x": x}), F.interpolate(x, scale_factor=(2, 0.7), mode=mode), atol=1e-12, strict=True)


def test_instance_norm_updates_and_reads_its_averages():
    ours = [RNG.standard_normal(4), RNG.uniform(1, 2, 4)]
    theirs = tensors(ours)
    sw.grad(lambda x: F.instance_norm(x, *ours, momentum=0.3).sum())(X)
    torch.nn.functional.instance_norm(tensors(X), *theirs, momentum=0.3)
    assert_allclose(ours, [average.numpy() for average in theirs])
    expected = torch.nn.functional.instance_norm(tensors(X), *theirs, use_input_stats=False)
    assert_allclose(F.instance_norm(X, *ours, use_input_stats=False), expected.numpy())
    with pytest.raises(TypeError, match="cannot be updated in place under jit"):
        sw.jit(lambda x: F.instance_norm(x, *ours))(X)


@pytest.mark.parametrize("leading", [((), ()), ((3,), (1,)), ((1, 2), (3, 2)), ((2, 1, 3), (3,))])
def test_attention_broadcasts(leading):
    q, (k, v) = RNG.standard_normal((*leading[0], 4, 6)), RNG.standard_normal((2, *leading[1], 5, 6))
    args = q, k, v, RNG.standard_normal((4, 5))
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors(args)).numpy()
    assert_allclose(F.scaled_dot_product_attention(*args), expected, atol=1e-12, strict=True)


@pytest.mark.parametrize("name", ["lstm", "gru", "rnn_tanh", "rnn_relu"])
@pytest.mark.parametrize(
    ("layers", "both", "biased", "batch_first"),
    [(1, False, True, False), (2, True, False, True), (3, False, True, True)],
)
def test_recurrent_functions_take_a_module_s_parameters(name, layers, both, biased, batch_first):
    kind, _, function = name.partition("_")
    options = {"bias": biased, "batch_first": batch_first, "bidirectional": both} | (
        {"nonlinearity": function} if function else {}
    )
    module = getattr(torch.nn, kind.upper())(9, 5, layers, **options).double()
    x, states = X[0], RNG.standard_normal((2, layers * (1 + both), X.shape[2 - batch_first], 5))
    hx, params = tuple(states) if name == "lstm" else states[0], [p.detach().numpy() for p in module.parameters()]

    def ours(params):
        return getattr(F, name)(x, hx, params, biased, layers, 0.0, False, both, batch_first)

    y, last = module(tensors(x), tensors(hx))
    for result, expected in zip(ours(params), (y, *(last if name == "lstm" else [last])), strict=True):
        assert_allclose(result, expected.detach().numpy(), atol=1e-12)
    gradients = sw.grad(lambda params: (ours(params)[0] ** 2).sum())(params)
    for gradient, expected in zip(gradients, torch.autograd.grad((y**2).sum(), [*module.parameters()]), strict=True):
        assert_allclose(gradient, expected.numpy(), atol=1e-10)


@pytest.mark.parametrize("x", [X.ravel(), X.reshape(2, -1) * (1 + 2j)], ids=["real", "complex"])
def test_stft_gives_complex_numbers(x):
    options = {"window": np.hanning(16), "return_complex": True if x.ndim == 1 else None}
    expected = torch.stft(tensors(x), 16, **{name: tensors(value) for name, value in options.items()})
    assert_allclose(F.stft(x, 16, **options), expected.numpy(), atol=1e-12, strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.interpolate(X), "either size or scale_factor"),
        (lambda: F.interpolate(X, 3, mode="linear"), "takes 3 axes"),
        (lambda: F.interpolate(X, 3, align_corners=False), "align_corners can only"),
        (lambda: F.interpolate(X, 3, antialias=True), "antialias can only"),
        (lambda: F.interpolate(X, scale_factor=0.1), "leave a cell"),
        (lambda: F.grid_sample(X[None], X, "bicubic"), "unless mode is"),
        (lambda: F.affine_grid(np.ones((1, 2, 3)), (2, 1, 3, 3)), "theta has shape"),
        (lambda: F.instance_norm(X, use_input_stats=False), "give both"),
        (lambda: F.scaled_dot_product_attention(X, X, X, dropout_p=0.1), "no seed"),
        (lambda: F.gru(X[0], X[0], [X[0, 0]] * 3, True, 1, 0.0, False, False, False), "params has 3 arrays"),
    ],
)
def test_refusals_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
