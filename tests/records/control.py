"""Branches and loops, against Python's own."""

import numpy as np
from hypothesis import strategies as st

import stridewise as sw

from harness import Bad, Case, Floats, Record, shapes


def python_scan(f, carry, xs, reverse=False):
    ys = {}
    for row in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[row] = f(carry, xs[row])
    return carry, np.stack([ys[row] for row in sorted(ys)])


def python_while(condition, body, state):
    while condition(state):
        state = body(state)
    return state


def python_cond(predicate, if_true, if_false, *operands):
    return (if_true if predicate else if_false)(*operands)


def recurrence(scan):
    return lambda h, xs, w, reverse: scan(lambda h, x: (np.tanh(h * w + x) / 2, h * x), h, xs, reverse=reverse)


def iteration(while_loop):
    def function(x, w, turns):
        return while_loop(lambda s: s[0] < turns, lambda s: (s[0] + 1, np.sin(s[1]) * w), (0, x))[1]

    return function


def choice(cond):
    def function(x, w, flags):
        # In a loop the predicate has no value, even under a gradient's tape.
        def step(x, flag):
            return cond(flag, lambda v: np.sin(v) * w, lambda v: v / 2, x), x

        return (python_scan if cond is python_cond else sw.scan)(step, x, flags)[0]

    return function


def scan_case(shape, length, reverse):
    return Case(Floats(shape), Floats((length, *shape)), Floats(shape[-1:], -1, 1), reverse)


def pair_case(shape, setting):
    return Case(Floats(shape), Floats(shape[-1:], -1, 1), setting)


RECORDS = [
    Record(
        "scan",
        recurrence(sw.scan),
        recurrence(python_scan),
        st.builds(scan_case, shapes(max_rank=2), st.integers(1, 4), st.booleans()),
        [
            Bad(
                Case(Floats((2,)), Floats((3, 4, 2)), Floats(()), False),
                r"carry starts as .*\(2,\).*\(4, 2\)",
                TypeError,
            ),
            Bad(Case(Floats(()), Floats(()), Floats(()), False), "xs has no axes"),
        ],
        examples=5,
    ),
    Record(
        "while_loop",
        iteration(sw.while_loop),
        iteration(python_while),
        st.builds(pair_case, shapes(max_rank=2), st.integers(0, 4)),
        [Bad(Case(Floats(()), Floats(()), np.arange(2)), "must be one truth value")],
        examples=5,
        waits=True,
    ),
    Record(
        "checkpoint",
        sw.checkpoint(lambda x, w, power: np.sin(x * w) ** power),
        lambda x, w, power: np.sin(x * w) ** power,
        st.builds(pair_case, shapes(max_rank=2), st.integers(1, 2)),
        examples=5,
    ),
    Record(
        "cond",
        choice(sw.cond),
        choice(python_cond),
        st.builds(pair_case, shapes(max_rank=2), st.lists(st.booleans(), min_size=1, max_size=3).map(np.array)),
        examples=5,
        waits=True,
    ),
]
