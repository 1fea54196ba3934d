"""Operators on integers lose nothing on a way through floats."""

import numpy as np
import pytest

from onnx_models import parsed, session

pytest.importorskip("onnx")

from stridewise.onnx import load

F = np.float32


@pytest.mark.parametrize("mode", ['"linear"', '"linear", antialias = 1', '"cubic"', '"cubic", antialias = 1'])
@pytest.mark.parametrize(("kind", "value"), [("uint8", 200), ("uint8", 255), ("int8", -100), ("int32", 10**9 + 1)])
def test_resizing_keeps_a_flat_image(mode, kind, value):
    text = f'({kind}[1, 1, 23, 31] x) => ({kind}[] y) {{ y = Resize <mode = {mode}> (x, "", zoom) }}'
    for zoom in ([0.3, 0.7], [1.7, 0.45]):
        y = load(parsed(text, 18, zoom=F([1, 1, *zoom]))).run({"x": np.full((1, 1, 23, 31), value, kind)})["y"]
        assert (y.dtype, np.unique(y).tolist()) == (kind, [value])


@pytest.mark.parametrize("antialias", [0, 1])
def test_resized_bytes_round_as_in_onnx_runtime(antialias):
    text = (
        f'(uint8[1, 1, 1, 64] x) => (uint8[] y) {{ y = Resize <mode = "linear", antialias = {antialias}> (x, "", s) }}'
    )
    model = parsed(text, 18, s=F([1, 1, 1, 0.5]))
    feeds = {"x": np.random.default_rng(0).integers(0, 256, (1, 1, 1, 64), np.uint8)}
    got, (expected,) = load(model).run(feeds)["y"], session(model).run(None, feeds)
    assert np.mean(got == expected) > 0.85  # Ties may go either way.


@pytest.mark.parametrize(("operator", "indices"), [("ScatterND", [[2], [0], [2]]), ("ScatterElements", [-1, 0, 2])])
@pytest.mark.parametrize("kind", ["int64", "uint64"])
def test_scattering_adds_large_integers_exactly(operator, indices, kind):
    text = f'({kind}[n] x) => ({kind}[] y) {{ y = {operator} <reduction = "add"> (x, i, u) }}'
    model = parsed(text, i=indices, u=np.array([2**62 + 1, 2**63 - 3, 2**53 + 1], kind))
    assert load(model).run({"x": [1, 2, 3]})["y"].tolist() == [2**63 - 2, 2, 2**62 + 2**53 + 5]


def test_integer_powers():
    graph = load(parsed("(int64[n] x, int32[n] e) => (int64[] y) { y = Pow (x, e) }"))
    feeds = {"x": [2, 1, -1, -1, -3, 3, 0], "e": [-1, -5, -3, -2, -2, 39, 0]}
    assert graph.run(feeds)["y"].tolist() == [0, 1, -1, 1, 0, 3**39, 1]


@pytest.mark.parametrize("kind", ["int64", "double"])
def test_a_wide_exponent_stays_odd(kind):
    graph = load(parsed(f"(float[1] x, {kind}[1] e) => (float[] y) {{ y = Pow (x, e) }}"))
    assert graph.run({"x": [-1], "e": [2**24 + 1]})["y"].tolist() == [-1]


@pytest.mark.parametrize("body", ["y = Pad (x, pads, large)", 'y = Resize (x, "", zoom)', "y = Clip (x, large)"])
def test_moving_large_integers_keeps_them(body):
    model = parsed(f"(int64[n] x) => (int64[] y) {{ {body} }}", pads=[1, 1], large=2**53 + 1, zoom=F([2]))
    assert set(load(model).run({"x": [2**53 + 1]})["y"].tolist()) == {2**53 + 1}
