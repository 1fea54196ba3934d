"""Softmax, normalisation, losses and the like, against SciPy and plain formulas."""

import numpy as np
from hypothesis import strategies as st
from scipy import special

import stridewise as sw

from harness import Bad, Case, Floats, Record, shapes

M, T, C = Floats((5, 3)), Floats((4, 3, 2)), Floats((3,))
G = Floats((2, 6, 3, 4))
LABELS = np.array([2, 0, 0, 1, 2])
REDUCTIONS = ("none", "sum", "mean_by_weight", "mean_by_nonzero_weight_count")


def batch_norm(x, scale, bias, mean=None, variance=None, eps=1e-5, return_statistics=False, channels_last=False):
    x = x if channels_last else np.moveaxis(x, 1, -1)
    rows = x.reshape(-1, x.shape[-1])
    mean, variance = (rows.mean(0), rows.var(0)) if mean is None else (mean, variance)
    y = (x - mean) / np.sqrt(variance + eps) * scale + bias
    y = y if channels_last else np.moveaxis(y, -1, 1)
    return (y, mean, variance) if return_statistics else y


def layer_norm(x, scale=1, bias=0, axis=(-1,), eps=1e-5):
    last = range(-len(axis), 0)
    y = (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + eps)
    return np.moveaxis(np.moveaxis(y, axis, last) * scale + bias, last, axis)


def group_norm(x, groups, scale=1, bias=0, eps=1e-5, channels_last=False):
    x = x if channels_last else np.moveaxis(x, 1, -1)
    axes = tuple(range(1, x.ndim))
    y = np.concatenate([layer_norm(part, axis=axes, eps=eps) for part in np.split(x, groups, -1)], -1) * scale + bias
    return y if channels_last else np.moveaxis(y, -1, 1)


def instance_norm(x, *vectors, channels_last=False, **options):
    return group_norm(x, x.shape[-1 if channels_last else 1], *vectors, channels_last=channels_last, **options)


def prelu(x, slope, channels_last=False):
    slope = slope if channels_last else slope.reshape(slope.shape + (1,) * (x.ndim - 2))
    return np.maximum(x, 0) + slope * np.minimum(x, 0)


def splitmix(shape, *seeds):
    """The generator's words, in Python's integers."""

    def mixed(z):
        z %= 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    key, step = 0, 0x9E3779B97F4A7C15
    for seed in seeds:
        key = mixed((key ^ seed) + step)
    return np.array([mixed(key + step * (i + 1)) for i in range(np.prod(shape))], np.uint64).reshape(shape)


def seed_of(x):
    """A 7 that is a node if x is."""
    return np.full_like(x, 7, np.int64, shape=())


def random_uniform(low, high):
    return sw.random_uniform(low.shape, (3, seed_of(low)), low, high, dtype=low.dtype)


def random_normal(mean, std):
    return sw.random_normal(mean.shape, seed_of(mean), mean, std, dtype=mean.dtype)


def box_muller(mean, std):
    first, second = ((half + 0.5) / 2**32 for half in divmod(splitmix(mean.shape, 7), 2**32))
    return mean + std * np.sqrt(-2 * np.log(first)) * np.cos(2 * np.pi * second)


def reduced(losses, weights, reduction):
    weights = np.broadcast_to(1 if weights is None else weights, losses.shape)
    if reduction == "none":
        return losses * weights
    divisor = {"sum": 1, "mean_by_weight": weights.sum()}.get(reduction, np.count_nonzero(weights))
    return (losses * weights).sum() / divisor


def softmax_cross_entropy(logits, labels, weights=None, reduction=None, channels_last=False):
    axis = -1 if channels_last else 1
    if labels.dtype.kind != "f":
        labels = np.moveaxis(np.eye(logits.shape[axis])[labels], -1, axis)
    return reduced(-(labels * special.log_softmax(logits, axis)).sum(axis), weights, reduction)


def sigmoid_cross_entropy(logits, labels, weights=None, reduction=None):
    chance = special.expit(logits)
    return reduced(-labels * np.log(chance) - (1 - labels) * np.log(1 - chance), weights, reduction)


def squared_error(predictions, labels, weights=None, reduction=None):
    return reduced((predictions - labels) ** 2, weights, reduction)


def ctc_of_one_label(logits):
    ones = np.ones_like(logits[:, 0, 0], int)
    return sw.ctc_loss(logits, ones[:, None], 2 * ones, ones, reduction="none")


def clip_by_norm(x, max_norm, axis=None, average=False):
    squares = (x * x).sum(axis, keepdims=True)
    return x * np.minimum(1, max_norm * (x.size / squares.size if average else 1) / np.sqrt(squares))


def dropout(x, rate, seed):
    return x * (sw.dropout(np.ones(x.shape), rate, seed) != 0) / (1 - rate)


@st.composite
def batch_norm_cases(draw):
    batch, channels, space, last = (
        draw(st.integers(3, 5)),
        draw(st.integers(1, 3)),
        draw(shapes(0, 2)),
        draw(st.booleans()),
    )
    x, vector = Floats((batch, *space, channels) if last else (batch, channels, *space)), Floats((channels,))
    statistics = draw(st.sampled_from([(), (), (vector, Floats((channels,), 0.5, 2))]))
    return Case(x, vector, vector, *statistics, eps=0.1, channels_last=last, return_statistics=draw(st.booleans()))


def loss_cases(*calls):
    """Each call is its arguments, then its options."""
    return st.builds(
        lambda call, reduction: Case(*call[:-1], **call[-1], reduction=reduction),
        st.sampled_from(calls),
        st.sampled_from(REDUCTIONS),
    )


def record(function, reference, cases, *bad):
    return Record(function.__name__, function, reference, st.sampled_from(cases) if type(cases) is list else cases, bad)


ALONG_AXES = [Case(T, -1), Case(T, 0), Case(T, 1), Case(C, 0)]
SHARES = Floats((5, 3), 0, 1)
WEIGHTED = [(M, SHARES, {}), (M, SHARES, Floats((5, 1), 0.5, 2), {}), (M, SHARES, np.array([0, 2, 1]), {})]

RECORDS = [
    record(sw.softmax, special.softmax, ALONG_AXES, Bad(Case(M, 2), "softmax: axis 2")),
    record(sw.log_softmax, special.log_softmax, ALONG_AXES),
    record(sw.logsumexp, special.logsumexp, [Case(T), Case(T, 1), Case(T, (0, 2), keepdims=True)]),
    record(
        sw.batch_norm,
        batch_norm,
        batch_norm_cases(),
        Bad(Case(C, C, C), "needs a batch axis and a channel axis"),
        Bad(Case(T, Floats((2,)), Floats((2,))), "scale has shape .*Did you mean channels_last=True"),
        Bad(Case(T, C, C, C), "both mean and variance"),
        Bad(Case(T, C, C, eps=-1), "eps must be"),
    ),
    record(
        sw.layer_norm,
        layer_norm,
        [Case(M), Case(M, C, C), Case(T, C, axis=(1,), eps=0.5), Case(T, *[Floats((2, 4))] * 2, axis=(2, 0))],
        Bad(Case(T, C), r"scale has shape \(3,\).*needs \(2,\)"),
    ),
    record(
        sw.group_norm,
        group_norm,
        [
            Case(G, 2),
            Case(G, 3, *[Floats((6,))] * 2, eps=0.5),
            Case(G, 2, Floats((4,)), channels_last=True),
            Case(M, 1, eps=1),
        ],
        Bad(Case(G, 4), "6 channels .* do not divide into 4 groups"),
        Bad(Case(G, 2, C), r"scale has shape \(3,\)"),
        Bad(Case(C, 1), "needs a batch axis"),
    ),
    record(
        sw.instance_norm,
        instance_norm,
        [Case(G), Case(T, C, C, eps=0.5), Case(G, *[Floats((4,))] * 2, channels_last=True)],
        Bad(Case(M), "at least one spatial axis"),
        Bad(Case(T, C, C, channels_last=True), "one value per channel"),
    ),
    record(
        sw.prelu,
        prelu,
        [Case(T, C), Case(M, C), Case(T, Floats((2,)), channels_last=True), Case(C, Floats(())), Case(T, Floats((1,)))],
        Bad(Case(T, Floats((2,))), "one per channel"),
    ),
    record(
        random_uniform,
        lambda low, high: low + (high - low) * (splitmix(low.shape, 3, 7) / 2**64),
        [Case(M, C), Case(T, Floats(()))],
        Bad(Case(M, T), "high has shape"),
    ),
    record(random_normal, box_muller, [Case(M, Floats((3,), 0.5, 2))], Bad(Case(M, -1), "std must be at least 0")),
    record(
        sw.softmax_cross_entropy,
        softmax_cross_entropy,
        loss_cases(
            (M, LABELS, {}),
            (M, LABELS.astype(np.uint8), Floats((5,), 0.5, 2), {}),
            (M, SHARES, np.array([0, 1, 2, 0, 1]), {}),
            (T, np.arange(8).reshape(4, 2) % 3, {}),
            (T, np.arange(12).reshape(4, 3) % 2, 2, {"channels_last": True}),
        ),
        Bad(Case(M, LABELS + 1), "labels holds 3.*3 classes"),
        Bad(Case(M, LABELS - 1), "labels holds -1"),
        Bad(Case(M, np.eye(3, dtype=int)[LABELS]), "convert one-hot labels to floats"),
        Bad(Case(M, LABELS[:4]), r"labels has shape \(4,\)"),
        Bad(Case(T, np.zeros((4, 3), int)), "Did you mean channels_last=True"),
        Bad(Case(M, LABELS * 1.0), "must hold integer classes", TypeError),
        Bad(Case(M, LABELS, reduction="average"), "reduction must be one of"),
    ),
    record(sw.sigmoid_cross_entropy, sigmoid_cross_entropy, loss_cases(*WEIGHTED)),
    record(
        sw.squared_error,
        squared_error,
        loss_cases(*WEIGHTED),
        Bad(Case(Floats((3, 1)), C), "must agree"),
        Bad(Case(M, M, Floats((5,))), r"weights of shape \(5,\)"),
    ),
    Record(
        "ctc_loss",
        ctc_of_one_label,
        # Of two frames of two classes, only two blanks do not spell the label.
        lambda logits: -np.log(1 - special.softmax(logits, 2)[..., 0].prod(1)),
        st.just(Case(Floats((3, 2, 2)))),
        examples=1,
        cpu_only=True,
    ),
    record(
        sw.clip_by_norm,
        clip_by_norm,
        [Case(T, 1), Case(T, 1.5, 1), Case(T, 0.4, (0, 2), average=True), Case(M, Floats((), 1, 2), -1)],
        Bad(Case(M, -1), "max_norm must be at least 0"),
    ),
    record(
        sw.embedding,
        lambda table, indices: table[indices],
        [Case(M, LABELS), Case(T, np.array([[3, 3], [0, 1]], np.uint64))],
        *(Bad(Case(M, [index]), f"index {index} is out of range") for index in (5, -1)),
        Bad(Case(M, [1.0]), "must be integers", TypeError),
    ),
    record(
        sw.dropout,
        dropout,
        [Case(T, 0.25, 7), Case(M, 0.5, (1, np.array([2, 3]))), Case(M, 0, 0)],
        Bad(Case(M, 1.5, 0), "rate is the share"),
        *(Bad(Case(M, 0.5, seed), "seed must hold integers", TypeError) for seed in (np.ones(1), None)),
    ),
]
