"""Recurrent layers, attention and the rotary embedding, against loops over one sequence or one query at a time."""

import functools

import numpy as np
from hypothesis import strategies as st
from scipy import special

import stridewise as sw

from harness import Bad, Case, Floats, Record

FUNCTIONS = {
    "sigmoid": special.expit,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "affine": lambda x, alpha=1, beta=0: alpha * x + beta,
    "leaky_relu": lambda x, alpha=0.01: np.where(x >= 0, x, alpha * x),
    "thresholded_relu": lambda x, alpha=1: x * (x > alpha),
    "scaled_tanh": lambda x, alpha=1, beta=1: alpha * np.tanh(beta * x),
    "hard_sigmoid": lambda x, alpha=0.2, beta=0.5: np.clip(alpha * x + beta, 0, 1),
    "elu": lambda x, alpha=1: np.where(x >= 0, x, alpha * (np.exp(x) - 1)),
    "softsign": lambda x: x / (1 + abs(x)),
    "softplus": lambda x: np.log1p(np.exp(x)),
}
USUAL = {"h": ["tanh"], "rzh": ["sigmoid", "tanh"], "ifco": ["sigmoid", "tanh", "tanh"]}
SMOOTH = ["sigmoid", "tanh", ("affine", 0.3, 0.1), ("scaled_tanh", 1.2, 0.7), "softplus"]


def cell_step(x, h, c, w, r, bias, recurrent_bias, peepholes, gates, functions, clip, coupled, linear_before_reset):
    def function(number, z, bound=clip):
        name, *numbers = [functions[number]] if isinstance(functions[number], str) else functions[number]
        return FUNCTIONS[name](z if bound is None else np.clip(z, -bound, bound), *numbers)

    def named(vector, names=gates):
        return dict(zip(names, np.split(vector, len(names)), strict=True))

    outer, inner = named(w @ x + bias), named(r @ h + recurrent_bias)
    z = {gate: outer[gate] + inner[gate] for gate in gates}
    if len(gates) == 1:
        return function(0, z["h"]), c
    if len(gates) == 3:
        reset, update = function(0, z["r"]), function(0, z["z"])
        share = reset * inner["h"] if linear_before_reset else named(r @ (reset * h) + recurrent_bias)["h"]
        return update * h + (1 - update) * function(1, outer["h"] + share), c
    peep = named(peepholes, gates.replace("c", ""))
    i = function(0, z["i"] + peep["i"] * c)
    c = i * function(1, z["c"]) + c * (1 - i if coupled else function(0, z["f"] + peep["f"] * c))
    return function(0, z["o"] + peep["o"] * c) * function(2, c, None), c


def recurrent(roles, x, w, r, bias=None, recurrent_bias=None, h=None, c=None, peepholes=None, **options):
    direction, lengths, count = options.get("direction", "forward"), options.get("lengths"), len(USUAL[roles])
    x = x.swapaxes(0, 1) if options.get("time_major") else x
    (batch, steps, _), units, directions = x.shape, r.shape[-1], 2 if direction == "both" else 1

    def each(array, *shape):
        return np.zeros((directions, *shape)) if array is None else np.array(array).reshape(directions, *shape)

    rows = len(roles) * units
    weights = each(w, rows, x.shape[2]), each(r, rows, units), each(bias, rows), each(recurrent_bias, rows)
    weights += (each(peepholes, 3 * units),)
    h, c, y = each(h, batch, units), each(c, batch, units), np.zeros((batch, steps, directions, units))
    functions = list(options.get("activations") or USUAL[roles]) * 2
    rest = options.get("clip"), options.get("coupled"), options.get("linear_before_reset", True)
    for d, n in np.ndindex(directions, batch):
        times = range(steps if lengths is None else lengths[n])
        for t in reversed(times) if d or direction == "reverse" else times:
            own = [array[d] for array in weights] + [options.get("gates", roles), functions[d * count :]]
            h[d, n], c[d, n] = cell_step(x[n, t], h[d, n], c[d, n], *own, *rest)
            y[n, t, d] = h[d, n]
    y = y.reshape(batch, steps, directions * units)
    states = [state if directions == 2 else state[0] for state in (h, c)[: 1 + (roles == "ifco")]]
    return y.swapaxes(0, 1) if options.get("time_major") else y, *states


def by_position(function):
    """The harness fills in only positional arguments."""

    def call(x, w, r, bias=None, recurrent_bias=None, h=None, c=None, peepholes=None, **options):
        given = {name: value for name, value in {"h": h, "c": c, "peepholes": peepholes}.items() if value is not None}
        return function(x, w, r, bias, recurrent_bias, **given, **options)

    return call


@st.composite
def recurrent_cases(draw, roles, sizes=(3, 4, 3, 3), functions=SMOOTH, clips=(None,)):
    batch, steps, features, units = (draw(st.integers(1, most)) for most in sizes)
    options = {"direction": draw(st.sampled_from(["both", "forward", "reverse"])), "time_major": draw(st.booleans())}
    both, rows = (2,) * (options["direction"] == "both"), len(roles) * units

    def weights(*shape):
        return Floats((*both, *shape), -(units**-0.5), units**-0.5)

    def perhaps(*shape):
        return draw(st.sampled_from([weights(*shape), weights(*shape), None]))

    if draw(st.booleans()):
        options["lengths"] = np.array(draw(st.lists(st.integers(0, steps), min_size=batch, max_size=batch)))
    if draw(st.booleans()):
        count = len(USUAL[roles]) * draw(st.integers(1, 1 + len(both)))
        options["activations"] = [draw(st.sampled_from(functions)) for _ in range(count)]
    options["clip"] = draw(st.sampled_from(clips))
    x = Floats((steps, batch, features) if options["time_major"] else (batch, steps, features))
    arrays = [x, weights(rows, features), weights(rows, units), perhaps(rows), perhaps(rows), perhaps(batch, units)]
    if roles == "rzh":
        options |= {"gates": draw(st.sampled_from(["rzh", "zrh"])), "linear_before_reset": draw(st.booleans())}
    if roles == "ifco":
        options |= {"gates": draw(st.sampled_from(["ifco", "iofc", "cifo"])), "coupled": draw(st.booleans())}
        arrays += [perhaps(batch, units), draw(st.sampled_from([weights(3 * units), None]))]
    return Case(*arrays, **options)


def attention(q, k, v, mask=None, causal=False, scale=None, window=None, offset=0, softcap=None, heads_last=False):
    q, k, v = (x.swapaxes(-2, -3) if heads_last else x for x in (q, k, v))
    y, keys = np.zeros((*q.shape[:-1], v.shape[-1])), np.arange(k.shape[-2])
    mask = np.broadcast_to(True if mask is None else mask, (*q.shape[:-1], len(keys)))
    before, after = (np.inf if side is None else side for side in window or (None, None))
    for *item, head, query in np.ndindex(q.shape[:-1]):
        own, shared = (*item, head, query), (*item, head // (q.shape[-3] // k.shape[-3]))
        scores = k[shared] @ q[own] * (q.shape[-1] ** -0.5 if scale is None else scale)
        scores = softcap * np.tanh(scores / softcap) if softcap else scores
        seen = (keys >= query + offset - before) & (keys <= query + offset + (0 if causal else after))
        seen &= mask[own] if mask.dtype == bool else mask[own] != -np.inf
        if seen.any():
            y[own] = special.softmax((scores if mask.dtype == bool else scores + mask[own])[seen]) @ v[shared][seen]
    return y.swapaxes(-2, -3) if heads_last else y


@st.composite
def attention_cases(draw, sizes=(2, 2, 4, 5, 3, 3), batches=((2,), (1,), (), (2, 2))):
    heads, group, queries, keys, depth, value_depth = (draw(st.integers(1, most)) for most in sizes)
    batch, last = draw(st.sampled_from(batches)), draw(st.booleans())

    def operand(heads, positions, depth):
        return Floats((*batch, *((positions, heads) if last else (heads, positions)), depth))

    scores = [draw(st.sampled_from([size, 1])) for size in (*batch, heads * group, queries, keys)]
    shape, rng = tuple(scores[draw(st.integers(0, len(scores))) :]), np.random.default_rng(draw(st.integers(0, 99)))
    hidden = np.where(rng.random(shape) < 0.3, -np.inf, rng.integers(-2, 2, shape))
    padding = np.arange(keys) < rng.integers(keys + 1, size=(*shape[:-1], 1))
    mask = draw(st.sampled_from([Floats(shape), rng.random(shape) < 0.7, hidden, padding, None, None]))
    side = st.none() | st.integers(0, keys // 2)
    options = {
        "causal": st.booleans(),
        "scale": st.sampled_from([None, 0.3]),
        "window": st.none() | st.tuples(side, side),
        "offset": st.sampled_from([0, 0, keys - queries, 1, -1]),
        "softcap": st.sampled_from([None, None, 1.5]),
    }
    operands = operand(heads * group, queries, depth), operand(heads, keys, depth), operand(heads, keys, value_depth)
    return Case(*operands, mask, heads_last=last, **draw(st.fixed_dictionaries(options)))


def rotary_embedding(x, cos=None, sin=None, offset=0, base=10000, interleaved=False):
    pairs = x.shape[-1] // 2 if cos is None else cos.shape[-1]
    angles = np.outer(offset + np.arange(x.shape[-2]), float(base) ** (-np.arange(pairs) / pairs))
    first = np.arange(pairs) * (2 if interleaved else 1)
    second, y = first + (1 if interleaved else pairs), x.copy()
    turned = (x[..., first] + 1j * x[..., second]) * (np.exp(1j * angles) if cos is None else cos + 1j * sin)
    y[..., first], y[..., second] = turned.real, turned.imag
    return y


def recurrent_record(function, roles, *bad):
    reference = functools.partial(recurrent, roles)
    return Record(function.__name__, by_position(function), reference, recurrent_cases(roles), bad, waits=True)


X, Q, TABLE = Floats((2, 4, 3)), Floats((2, 4, 3, 6)), Floats((3, 2))
LSTM, GRU, RNN = ((X, Floats((gates * 2, 3)), Floats((gates * 2, 2))) for gates in (4, 3, 1))

RECORDS = [
    recurrent_record(
        sw.lstm,
        "ifco",
        Bad(Case(TABLE, *LSTM[1:]), r"x has shape \(3, 2\), but must be \(batch, steps, features\)"),
        Bad(Case(*GRU), r"r has shape \(6, 2\), but for 2 units .* must be \(8, 2\)"),
        Bad(Case(*LSTM, direction="both"), r"must be \(2, 4 \* units, units\)"),
        Bad(Case(*LSTM, None, None, TABLE), r"h has shape \(3, 2\).*must be \(2, 2\)"),
        Bad(Case(*LSTM, lengths=[4, 5]), "lengths holds 5, but must be from 0 to the 4 steps"),
        Bad(Case(*LSTM, lengths=[-1, 2]), "lengths holds -1"),
        Bad(Case(*LSTM, lengths=[1, 2, 3]), r"lengths has shape \(3,\)"),
        Bad(Case(*LSTM, lengths=[1.0, 2.0]), "lengths must hold integers", TypeError),
        Bad(Case(*LSTM, gates="ifgo"), "gates must be the letters 'ifco'"),
        Bad(Case(*LSTM, activations="relu"), "activations must list 3"),
        Bad(Case(*LSTM, direction="backward"), "direction must be one of"),
    ),
    recurrent_record(sw.gru, "rzh", Bad(Case(*GRU, gates="hrz"), "with 'h' last"), Bad(Case(*GRU, clip=0), "positive")),
    recurrent_record(
        sw.rnn,
        "h",
        Bad(Case(*RNN, activations="gelu"), "an activation must be one of"),
        Bad(Case(*RNN, activations=[("relu", 2)]), "takes 0 numbers"),
    ),
    Record(
        "attention",
        sw.attention,
        attention,
        attention_cases(),
        [
            Bad(Case(TABLE, TABLE, TABLE), r"must be \(..., heads, positions, depth\)"),
            Bad(Case(Q, Floats((2, 4, 3, 5)), Q), "k must have q's batch and depth"),
            Bad(Case(Q, *[Floats((2, 3, 3, 6))] * 2), "the 3 heads of k must divide the 4 of q"),
            Bad(Case(Q, Q, Q, TABLE), "must broadcast to the scores'"),
            Bad(Case(Q, Q, Q, np.ones((3, 3), int)), "must hold bools", TypeError),
            Bad(Case(Q, Q, Q, window=3), r"window must be \(before, after\)"),
            Bad(Case(Q, Q, Q, softcap=0), "softcap must be positive"),
        ],
    ),
    Record(
        "rotary_embedding",
        sw.rotary_embedding,
        rotary_embedding,
        st.builds(
            lambda call, interleaved: Case(*call[:-1], **call[-1], interleaved=interleaved),
            st.sampled_from([(Q, {}), (Q, {"offset": 900, "base": 50}), (Q, TABLE, TABLE, {})]),
            st.booleans(),
        ),
        [
            Bad(Case(X), "an even number of features"),
            Bad(Case(Q, TABLE), "both cos and sin"),
            Bad(Case(Q, Q, Q), "up to 3 angles"),
            Bad(Case(Q, TABLE, TABLE, offset=1), "offset does not apply"),
        ],
    ),
]
