"""Codes and their products. The integers come from floats, so that the records' own draws serve."""

import numpy as np
from hypothesis import strategies as st

import stridewise as sw
from stridewise.ops.quantized.codes import DynamicQuantize

import reference
from harness import Bad, Case, Floats, Record, shapes

CODES, ZERO = np.arange(-3, 3, dtype=np.int8), np.int8(3)


def _codes(x, zero=ZERO):
    return sw.quantize_linear(x, 0.125, zero)


def _plain_codes(x):
    return np.clip(np.rint(8 * x) + 3, -128, 127)


def _plain_dynamic(x):
    x = x.astype(np.float32)
    low, high = min(x.min(), 0), max(x.max(), 0)
    scale = (high - low) / np.float32(255) if high > low else 1
    return np.clip(np.rint(x / scale) + np.rint(-low / scale), 0, 255)


RECORDS = [
    Record(
        "quantize_linear",
        _codes,
        _plain_codes,
        st.builds(Case, st.builds(Floats, shapes())),
        [
            Bad(Case(Floats((2,)), 0), "an integer type of 8 or 16 bits", TypeError),
            Bad(Case(Floats((3, 2)), np.zeros(3, np.int8)), "must broadcast"),
        ],
        order=0,
    ),
    Record(
        "dequantize_linear",
        lambda scale, codes: sw.dequantize_linear(codes, scale, -2),
        lambda scale, codes: (codes + 2) * scale,
        st.builds(Case, st.builds(Floats, st.sampled_from([(), (6,)])), st.just(CODES)),
    ),
    Record(
        "dynamic_quantize",
        lambda x: DynamicQuantize()(x.astype(np.float32))[0],
        _plain_dynamic,
        st.builds(Case, st.builds(Floats, shapes(1))),
        order=0,
    ),
    Record(
        "conv_integer",
        lambda x, w: sw.conv_integer(_codes(x), _codes(w), 3, -1, padding=1),
        lambda x, w: reference.conv(_plain_codes(x) - 3, _plain_codes(w) + 1, padding=1),
        st.just(Case(Floats((2, 3, 5, 4)), Floats((5, 3, 3, 2)))),
        order=0,
    ),
    Record(
        "matmul_integer",
        lambda a, b: sw.matmul_integer(_codes(a), _codes(b), 3, -1),
        lambda a, b: (_plain_codes(a) - 3) @ (_plain_codes(b) + 1),
        st.builds(Case, *[st.builds(Floats, st.sampled_from([(3,), (3, 3), (2, 3, 3)]))] * 2),
        order=0,
    ),
]
