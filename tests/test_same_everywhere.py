"""Random programs with views, changes in place and refilled arrays mean the same however they are run.

NumPy alone is the reference: for values, and by the complex step for gradients.
"""

import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose

import stridewise as sw

SHAPE = (4, 4)

VIEWS = [
    lambda a: a,
    lambda a: a.T,
    lambda a: a[1:],
    lambda a: a[:1],
    lambda a: a[..., ::2],
    lambda a: a[..., 1::2],
    lambda a: np.flip(a, 0),
    lambda a: np.array_split(a, 2)[0],
    lambda a: a[None][0],
    lambda a: np.swapaxes(a, 0, -1),
    lambda a: a.astype(a.dtype, copy=False),
]
RESHAPES = [lambda a: a.reshape(-1), lambda a: a.ravel(), lambda a: a.reshape(1, -1)]
COPIES = [
    lambda a: a.copy(),
    lambda a: a.flatten(),
    lambda a: a.astype(a.dtype),
    lambda a: +a,
    lambda a: a * a,
    np.tanh,
    lambda a: a[[0, -1]],
    lambda a: np.roll(a, 1, 0),
    lambda a: np.cumsum(a, 0),
    lambda a: a - a.mean(),
]
WITH_PLAIN = [
    lambda a, plain: a * plain,
    lambda a, plain: plain - a,
    lambda a, plain: a / (plain + 3),
    lambda a, plain: a @ np.ones((a.shape[-1], 1)) * plain,
    lambda a, plain: np.concatenate([a, plain]) ** 2,
    lambda a, plain: np.tensordot(plain, a, (0, 0)).reshape(-1) * 0.3,
]
UPDATES = [(operator.iadd, operator.add), (operator.isub, operator.sub), (operator.imul, operator.mul)]

INDICES = [0, -1, ..., np.s_[:1], np.s_[::2], np.s_[..., ::-1], np.s_[..., 0], [0, -1, 0], np.s_[..., [-1, 0]]]


class Program:
    """Each run draws the same steps from `seed`. It gives a weighted sum of some of its values."""

    def __init__(self, seed, in_place=True, assigns=True):
        self.seed, self.in_place, self.assigns = seed, in_place, assigns
        self.may_be_refused = False

    def __call__(self, x):
        rng = np.random.default_rng(self.seed)

        def pick(options):
            return options[rng.integers(len(options))]

        values, buffers, reshaped, total = [x * 1], {}, False, 0.0
        for _ in range(8):
            position, kind = rng.integers(len(values)), rng.integers(15 if self.in_place and self.assigns else 11)
            a = values[position]
            plain = buffers.setdefault(a.shape, np.empty(a.shape))
            plain[...] = rng.uniform(-1, 1, a.shape)
            if kind < 3:
                values.append(view if (view := pick(VIEWS)(a)).size else a)
            elif kind < 4:
                values.append(pick(RESHAPES)(a))
                reshaped = True
            elif kind < 5:
                values.append(pick(COPIES)(a))
            elif kind < 7:
                values.append(pick(WITH_PLAIN)(a, plain))
            elif kind < 8:
                before = total
                total += (a * plain).sum()
                total += before
            elif kind > 10:
                self.may_be_refused |= reshaped
                index = pick([*INDICES, plain > 0])
                value = pick([plain[index], 1.5, a.mean(), np.flip(a)[index], a[index] ** 2])
                if kind < 13:
                    a[index] = value
                elif kind < 14:
                    a[index] *= value
                else:
                    np.add.at(a, index, value.copy() if np.ndim(value) else value)
            else:
                self.may_be_refused |= reshaped
                values[position] = pick(UPDATES)[not self.in_place](a, pick([plain, 1.5, a.mean(), a]))
        for a in values:
            if rng.random() < 0.6:
                total += (a * rng.uniform(-1, 1, a.shape)).sum()
        for plain in buffers.values():
            plain[...] = np.nan
        return total + x.sum()


def reference(program, x, direction):
    """The value, and the slope along `direction`."""
    return program(x), program(x + 1e-30j * direction).imag * 1e30


def inputs(seed):
    return np.random.default_rng([seed, 1]).uniform(-1, 1, (2, *SHAPE))


def in_a_graph(f, x):
    node = sw.Graph().placeholder("x", SHAPE, "float64")
    return [result.eval({"x": x}) for result in f(node)]


WAYS = {
    "grad": lambda f, x: sw.value_and_grad(f)(x),
    "jit": lambda f, x: (sw.jit(f)(x), None),
    "jit of grad": lambda f, x: sw.jit(sw.value_and_grad(f))(x),
    "grad of grad": lambda f, x: sw.vjp(sw.value_and_grad(f), x)[0],
    "grad in a graph": lambda f, x: in_a_graph(sw.value_and_grad(f), x),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_traced_program_gives_what_numpy_gives_or_says_what_to_write(way, count=100):
    answered = 0
    for seed in range(count):
        program, (x, direction) = Program(seed), inputs(seed)
        expected, slope = reference(program, x, direction)
        try:
            value, gradient = WAYS[way](program, x)
        except TypeError as error:
            assert program.may_be_refused and "write a = a * b" in str(error), seed
            continue
        answered += 1
        assert_allclose(value, expected, 1e-9, 1e-9, err_msg=f"seed {seed}")
        if gradient is not None:
            assert_allclose((gradient * direction).sum(), slope, 1e-9, 1e-9, err_msg=f"seed {seed}")
    assert answered > 2 * count // 3


def test_a_graph_gives_what_numpy_gives_with_each_update_spelt_as_an_assignment(count=60):
    def with_gradient(node):
        y = Program(seed, assigns=False)(node)
        return y, *node.graph.gradients(y, [node])

    for seed in range(count):
        x, direction = inputs(seed)
        value, gradient = in_a_graph(with_gradient, x)
        expected = reference(Program(seed, in_place=False), x, direction)
        assert_allclose((value, (gradient * direction).sum()), expected, 1e-9, 1e-9, err_msg=f"seed {seed}")
