"""The spellings of attention that become one step, and their look-alikes that must not, against NumPy."""

import numpy as np
import pytest

import stridewise as sw
from stridewise.cli.profile import profile

HEADS, DEPTH, LOWEST = 4, 6, float(np.finfo(np.float32).min)
RNG = np.random.default_rng(0)
BIAS, TWO_WINDOWS = RNG.standard_normal((HEADS, 1, 1), np.float32), RNG.standard_normal((2, 1, 1, 1), np.float32)


def heads(x, order=(0, 2, 1, 3)):
    return x.reshape(*x.shape[:2], HEADS, DEPTH).transpose(order)


def joined(y):
    return y.transpose(0, 2, 1, 3).reshape(y.shape[0], y.shape[2], HEADS * DEPTH)


def attend(scores, v):
    return joined(sw.softmax(scores) @ heads(v))


def product(q, k):
    return heads(q) @ heads(k, (0, 2, 3, 1))


def hidden(q, k):
    """Some queries see no key."""
    return (q[:, None, :, :1] > 1) | (k[:, None, None, :, 0] > 0.5)


def bert(q, k, v):
    return attend(product(q, k) / 3 + (k[:, None, None, :, 0] > 0).astype(q.dtype) * LOWEST, v)


def scaled_factors(q, k, v):
    return attend((heads(q) * 0.6) @ (0.5 * heads(k, (0, 2, 3, 1))), v)


def dynamo(q, k, v):
    batch, keys = k.shape[:2]
    transposed = heads(k).reshape(batch * HEADS, keys, DEPTH).mT.reshape(batch, HEADS, DEPTH, keys)
    weights = sw.softmax(heads(q * 0.4) @ transposed + np.where(hidden(q, k), -np.inf, 0).astype(q.dtype))
    return joined(np.where(np.isnan(weights), 0, weights) @ heads(v))


def packed(q, k, v):
    parts = np.concatenate([k, v, k * v], 2).reshape(*k.shape[:2], 3, HEADS, DEPTH).transpose(2, 0, 3, 1, 4)
    return joined(sw.softmax(parts[0] * 0.3 @ parts[1].mT) @ parts[2])


def steps_first(q, k, v):
    q, k, v = (np.sin(x.swapaxes(0, 1)).reshape(x.shape[1], -1, DEPTH).swapaxes(0, 1) for x in (q, k, v))
    return (sw.softmax(q @ k.mT) @ v).swapaxes(0, 1)


def windows(q, k, v):
    q, k, v = (np.concatenate([x, -x]) for x in (q, k, v))
    scores = product(q, k) + BIAS * k[0, :, 0]
    scores = scores.reshape(-1, 2, *scores.shape[1:]) + TWO_WINDOWS * k[0, :, 1]
    return attend(scores.reshape(q.shape[0], *scores.shape[2:]), v)


def repeated_heads(q, k, v):
    return joined(sw.softmax(heads(q) @ np.repeat(heads(k)[:, :2], 2, 1).mT) @ np.repeat(heads(v)[:, 2:], 2, 1))


FOUND = {
    **{f.__name__: f for f in (bert, scaled_factors, dynamo, packed, steps_first, windows, repeated_heads)},
    "one head for all": lambda q, k, v: joined(sw.softmax(heads(q) @ heads(k)[:, :1].mT) @ heads(v)[:, 1:2]),
    "filled with -inf": lambda q, k, v: attend(np.where(hidden(q, k), -np.inf, product(q, k)), v),
    "kept from -inf": lambda q, k, v: attend(np.where(hidden(q, k), product(q, k), -np.inf), v),
    "filled with the lowest": lambda q, k, v: attend(np.where(hidden(q, k), LOWEST, product(q, k)), v),
    "kept from the lowest": lambda q, k, v: attend(np.where(hidden(q, k), product(q, k), LOWEST), v),
    "subtracted": lambda q, k, v: attend(product(q, k) - k[:, None, None, :, 0], v),
    "capped": lambda q, k, v: attend(np.tanh(product(q, k) / 4) * 2, v),
    "matrices": lambda q, k, v: sw.softmax(q[0] @ k[0].T) @ v[0],
    "along the positions": lambda q, k, v: sw.softmax(v.mT @ k) @ k.mT,
    "stepped": lambda q, k, v: sw.softmax(q[..., ::2] @ k[:, ::-1, 1::2].mT) @ v[..., ::-1],
    "scaled values": lambda q, k, v: attend(product(q, k), v * 2),
    "the op": lambda q, k, v: joined(sw.attention(heads(q), heads(k)[:, :2], heads(v)[:, 2:], ~hidden(q, k))),
    "the op, heads last": lambda *qkv: sw.attention(*(heads(x, range(4)) for x in qkv), causal=True, heads_last=True),
}
LEFT = {
    "another axis": lambda q, k, v: joined(sw.softmax(product(q, k), 2) @ heads(v)),
    "logarithms": lambda q, k, v: joined(sw.log_softmax(product(q, k)) @ heads(v)),
    "weights read twice": lambda q, k, v: (weights := sw.softmax(q @ k.mT)) @ v + weights[..., :1],
    "a modest fill": lambda q, k, v: attend(np.where(hidden(q, k), -4.0, product(q, k)), v),
    "a scaled mask": lambda q, k, v: attend((product(q, k) + k[:, None, None, :, 0]) * 0.5, v),
    "scores that are broadcast": lambda q, k, v: attend((q @ k.mT)[:, None] + BIAS * k[0, :, 0], v),
}


def labels_of(f, dtype, fixed):
    """Of the steps that compute `f`, having checked it at several sizes."""
    all_sizes = [(2, 70, 150)] if fixed else [(1, 1, 1), (3, 5, 2), (2, 70, 150)]
    batch, queries, keys = all_sizes[0] if fixed else ("batch", "queries", "keys")
    g = sw.Graph()
    lengths = {"q": queries, "k": keys, "v": keys}
    y = f(*(-g.placeholder(name, (batch, length, HEADS * DEPTH), dtype) for name, length in lengths.items()))
    for batch, queries, keys in all_sizes:
        arrays = [RNG.standard_normal((batch, length, HEADS * DEPTH), dtype) for length in (queries, keys, keys)]
        feeds = {g[name]: array for name, array in zip("qkv", arrays, strict=True)}
        tolerance = 1e-4 if dtype == "float32" else 1e-11
        np.testing.assert_allclose(y.eval(feeds), f(*(-x for x in arrays)), rtol=tolerance, atol=tolerance, strict=True)
    return [step.label for step in profile([y], feeds, runs=1).steps]


@pytest.mark.parametrize(("dtype", "fixed"), [("float32", False), ("float64", True)])
@pytest.mark.parametrize("name", FOUND)
def test_a_spelling_is_found(name, dtype, fixed):
    labels = labels_of(FOUND[name], dtype, fixed)
    assert labels.count("attention") == 1 and "softmax" not in labels


@pytest.mark.parametrize("name", LEFT)
def test_a_look_alike_is_left(name):
    assert "attention" not in labels_of(LEFT[name], "float32", False)


@pytest.mark.parametrize("name", ["scaled_factors", "packed", "repeated_heads", "the op"])
def test_heads_are_never_copied(name):
    assert not [label for label in labels_of(FOUND[name], "float32", False) if "transpose" in label]


def test_a_mask_that_turns_out_to_broadcast_the_scores():
    g = sw.Graph()
    x, mask = g.placeholder("x", ("n", 3, 4)), g.placeholder("mask", ("m", 3, 3))
    y = sw.softmax(x @ x.mT + mask) @ x
    for n, m in ((2, 2), (2, 1)):
        a, b = RNG.standard_normal((n, 3, 4), np.float32), RNG.standard_normal((m, 3, 3), np.float32)
        np.testing.assert_allclose(y.eval({x: a, mask: b}), sw.softmax(a @ a.mT + b) @ a, atol=1e-5)
