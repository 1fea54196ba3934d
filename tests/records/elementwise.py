"""Elementwise functions. NumPy's are their own reference; SciPy and plain formulas judge the others."""

import numpy as np
from hypothesis import strategies as st
from scipy import special

import stridewise as sw

from harness import Bad, Case, Floats, Record, shapes

ANYWHERE, POSITIVE, INSIDE_ONE = (), (0.5, 3), (-0.8, 0.8)

UNARY = {
    ANYWHERE: "negative positive absolute fabs square exp exp2 expm1 sin cos arctan sinh cosh tanh arcsinh "
    "sign floor ceil trunc rint deg2rad rad2deg",
    POSITIVE: "sqrt cbrt log log2 log10 log1p reciprocal",
    INSIDE_ONE: "tan arcsin arccos arctanh",
    (1.5, 4): "arccosh",
}
BINARY = {
    (ANYWHERE, ANYWHERE): "add subtract multiply maximum minimum hypot logaddexp",
    (ANYWHERE, POSITIVE): "divide arctan2 remainder fmod floor_divide",
    (POSITIVE, ANYWHERE): "power",
}
PREDICATES = "equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor"


@st.composite
def broadcasting(draw, *ranges):
    """One array for each range of values, in shapes that broadcast together."""
    full = draw(shapes())
    parts = [full[draw(st.integers(0, len(full))) :] for _ in ranges]
    parts = [tuple(draw(st.sampled_from([size, 1])) for size in part) for part in parts]
    return Case(*(Floats(part, *bounds) for part, bounds in zip(parts, ranges, strict=True)))


def numpy_record(name, *ranges, **options):
    return Record(name, getattr(np, name), getattr(np, name), broadcasting(*ranges), examples=5, **options)


def own_reference(name, function, *ranges, bad=()):
    return Record(name, function, function, broadcasting(*ranges), bad, examples=5)


def activation(function, reference):
    return Record(function.__name__, function, reference, broadcasting((-5, 5)), examples=5)


def tanh_gelu(x):
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


X = Floats((2, 3))
BAD_OPERATORS = [
    Bad(Case(X, Floats((2,))), r"shapes \(2, 3\) and \(2,\) cannot be broadcast"),
    Bad(Case(X, np.ones(3, object)), "object", TypeError),
    Bad(Case(X, np.ma.ones(3)), "masked", TypeError),
]

RECORDS = [
    *(numpy_record(name, bounds) for bounds, names in UNARY.items() for name in names.split()),
    *(numpy_record(name, *ranges) for ranges, names in BINARY.items() for name in names.split()),
    *(numpy_record(name, ANYWHERE, ANYWHERE, order=0, exact=True) for name in PREDICATES.split()),
    own_reference("operators", lambda a, b: np.add(a, b) * 2 - a * b / 4 + (-a) ** 2, (), (), bad=BAD_OPERATORS),
    own_reference("number_operands", lambda x: 2**x + 1 / x - x**0.5 + x**3 - (1 - x), (0.5, 1.5)),
    own_reference("where", lambda c, a, b: np.where(c > 0, a, b), (), (), ()),
    own_reference("clip", lambda x, low: np.clip(x, low, 0.75), (), (-1, 0)),
    own_reference("copy", lambda x: x.copy(), ()),
    activation(sw.relu, lambda x: np.maximum(x, 0)),
    activation(sw.sigmoid, special.expit),
    activation(sw.erf, special.erf),
    own_reference("erfc", lambda x: special.erfc(x * 1), (-3, 3)),
    activation(sw.gelu, lambda x: x * special.ndtr(x)),
    activation(sw.silu, lambda x: x * special.expit(x)),
    activation(sw.hard_swish, lambda x: np.select([x < -3, x > 3], [0, x], x * (x + 3) / 6)),
    activation(sw.leaky_relu, lambda x: np.maximum(x, x / 100)),
    activation(sw.elu, lambda x: np.maximum(x, 0) + np.exp(np.minimum(x, 0)) - 1),
    activation(sw.softplus, lambda x: np.log(1 + np.exp(x))),
    Record("tanh_gelu", lambda x: sw.gelu(x, approximate=True), tanh_gelu, broadcasting((-5, 5)), examples=5),
]
