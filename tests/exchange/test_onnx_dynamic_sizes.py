"""One model gives the same whether or not its sizes are declared."""

import os
import random

import numpy as np
import pytest

import stridewise as sw

from harness import assert_close
from onnx_models import normal, parsed, session

pytest.importorskip("onnx")

from stridewise.onnx import load, save

F = np.float32
MODELS = max(1, round(12 * float(os.environ.get("STRIDEWISE_EXAMPLES", "1"))))
SCALES = [0.1, 0.3, 1 / 3, 0.5, 0.7, 0.9, 1, 1.1, 1.15, 1.3, 1.5, 1.7, 2, 2.1, 3]
LENGTHS = [0, 1, 2, 3, 7, 10, 20, 30, 41, 47, 50, 90, 100, 170]


class Draft:
    """A random model in the making, on an input `x` of shape (1, 2, height, width)."""

    def __init__(self, seed):
        self.random, self.lines, self.arrays = random.Random(seed), [], {}
        self.pick = lambda *choices: self.random.choice(choices)

    def node(self, operator, *inputs, **attributes):
        names = [entry if isinstance(entry, str) else self.array(entry) for entry in inputs]
        options = ", ".join(f"{key} = {value!r}".replace("'", '"') for key, value in attributes.items())
        listed = ", ".join(name or '""' for name in names)
        self.lines.append(f"v{len(self.lines)} = {operator} {options and f'<{options}>'} ({listed})")
        return f"v{len(self.lines) - 1}"

    def array(self, value):
        self.arrays[name := f"a{len(self.arrays)}"] = value
        return name

    def length(self, x):
        return self.node("Gather", self.node("Shape", x), [self.pick(2, 3)])

    def integer(self, x):
        """A number, or arithmetic on a size."""
        small = [self.random.randint(-12, 12)]
        match self.pick("number", "integers", "integers", "floats"):
            case "number":
                return self.array(self.pick(small, small, [10**9], [2**63 - 1], [-(2**63)], [2**31 - 1]))
            case "integers":
                first = self.node(self.pick("Add", "Sub", "Mul", "Min", "Max"), small, self.length(x))
                return self.node(self.pick("Div", "Mod", "Sub", "Mul"), first, [self.pick(-3, -1, 2, 3)])
        return self.scaled(x)

    def scaled(self, x):
        code, dtype = self.pick((1, F), (1, F), (11, np.float64), (10, np.float16))
        size = self.node("Cast", self.length(x), to=code)
        for _ in range(self.pick(1, 1, 2)):
            size = self.node(self.pick("Mul", "Mul", "Div", "Add"), size, np.array([self.pick(*SCALES)], dtype))
        return self.node("Cast", self.node(self.pick("Floor", "Ceil", "Identity"), size), to=7)

    def model(self, y, opset):
        text = f"(float[1, 2, h, w] x) => (float[] y) {{ {' '.join(self.lines)} y = Identity ({y}) }}"
        return parsed(text, opset, **self.arrays)


def some_scales(d, x):
    if d.pick(True, False):
        return F([1, 1, d.pick(*SCALES), d.pick(*SCALES)])
    ratio = d.node("Div", d.node("Cast", d.scaled(x), to=1), d.node("Cast", d.length(x), to=1))
    return d.node("Concat", F([1, 1, d.pick(*SCALES)]), ratio, axis=0)


def resize(d, x):
    options = {
        "mode": d.pick("nearest", "nearest", "linear", "cubic"),
        "nearest_mode": d.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
        "coordinate_transformation_mode": d.pick(
            "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "tf_half_pixel_for_nn"
        ),
    }
    if d.pick(True, True, False):
        return d.node("Resize", x, "", some_scales(d, x), **options)
    return d.node("Resize", x, "", "", d.node("Concat", [1, 2], d.scaled(x), d.length(x), axis=0), **options)


def old_resize(d, x):
    return d.node("Resize", x, some_scales(d, x), mode=d.pick("nearest", "linear"))


def cut(d, x):
    return d.node("Slice", x, d.integer(x), d.integer(x), [d.pick(2, 3)], [d.pick(1, 2, -1, -1, -3)])


def reduction(d, x):
    name = d.pick("Max", "Min", "LogSumExp", "Sum", "Mean", "Prod", "L1", "L2", "LogSum", "SumSquare")
    return d.node(f"Reduce{name}", cut(d, x), d.pick([2], [3], [2, 3]))


def along_an_axis(d, x):
    name = d.pick("Softmax", "LogSoftmax", "LpNormalization", "CumSum", "Trilu")
    x = cut(d, x)
    return d.node(name, x, *([d.pick(2, 3)] if name in ("CumSum", "Trilu") else []))


def pad(d, x):
    widths = [d.node("Mod", d.integer(x), [5]) if d.pick(True, False) else [d.pick(-1, 0, 2)] for _ in range(2)]
    return d.node("Pad", x, d.node("Concat", *widths, axis=0), "", [3], mode=d.pick("constant", "edge", "wrap"))


def pool(d, x):
    options = {"kernel_shape": [1, d.pick(1, 2, 3)], "strides": [1, d.pick(1, 2, 3)], "ceil_mode": d.pick(0, 1)}
    return d.node(d.pick("MaxPool", "AveragePool"), x, auto_pad=d.pick("VALID", "SAME_UPPER", "NOTSET"), **options)


def count_up(d, x):
    limit = d.node("Squeeze", d.node("Cast", d.scaled(x), to=1), [0])
    return d.node("Range", F(d.pick(0, 0.1)), limit, F(d.pick(*SCALES)))


def reshape(d, x):
    entry = d.node("Sub", d.length(x), [d.pick(1, 2, 3)])
    x = d.node("Slice", x, [0], [1], [2])
    return d.node("Reshape", x, d.node("Concat", entry, d.pick([-1], [2], [1, -1]), axis=0))


def expand(d, x):
    target = d.node("Concat", [1, 1, 1], d.node("Mod", d.length(x), [2]), axis=0)
    return d.node("Expand", d.node("Slice", x, [0], [1], [3]), target)


def sizes_as_data(d, x):
    return d.node("Cast", d.node("Cast", d.node("Mul", d.scaled(x), [5]), to=d.pick(2, 3, 6)), to=1)


def two_steps(d, x):
    return d.pick(resize, cut, pad, pool, reduction)(d, d.pick(resize, cut, pad, pool)(d, x))


FAMILIES = [resize, old_resize, cut, reduction, along_an_axis, pad, pool, count_up, reshape, expand]
FAMILIES += [sizes_as_data, two_steps]


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_random_models(family):
    compared = 0
    for seed in range(MODELS):
        draft = Draft(f"{family.__name__} {seed}")
        model = draft.model(family(draft, "x"), 10 if family is old_resize else 19)
        dynamic = None
        for _ in range(4):
            x = normal(1, 2, draft.pick(*LENGTHS[:7]), draft.pick(*LENGTHS))
            try:
                expected = load(model, shapes={"x": x.shape}).run({"x": x})["y"]
            except ValueError:
                continue  # The model is not valid at this size.
            dynamic = dynamic or load(model)
            message = f"at {x.shape}: {draft.lines} with {draft.arrays}"
            got = dynamic.run({"x": x})["y"]
            np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5, err_msg=message, strict=True)
            compared += 1
    assert compared >= MODELS // 2


RESIZES = {
    "scale": 'y = Resize (x, "", zoom)',
    "size": 'f = Cast <to = 1> (shape) g = Mul (f, zoom) t = Cast <to = 7> (g) y = Resize (x, "", "", t)',
    "ratio": 'f = Cast <to = 1> (shape) r = Div (goal, f) y = Resize (x, "", r)',
}


@pytest.mark.parametrize("body", RESIZES.values(), ids=RESIZES)
def test_sizes_round_as_in_float32_and_still_do_once_saved(body, tmp_path):
    text = f"(float[1, n] x) => (float[] y) {{ shape = Shape (x) {body} }}"
    model = parsed(text, zoom=F([1, 1.3]), goal=F([1, 117]))
    graph = load(model)
    graph.save(tmp_path / "saved.safetensors")
    save(graph, tmp_path / "saved.onnx")
    restored, peer, saved = sw.load(tmp_path / "saved.safetensors"), session(model), session(tmp_path / "saved.onnx")
    widths = set()
    for n in range(10, 200, 1 if "goal" in body else 10):
        feeds = {"x": np.arange(n, dtype=F)[None]}
        (expected,) = peer.run(None, feeds)
        widths.add(expected.shape[1])
        assert {y.shape for y in (graph.run(feeds)["y"], restored.run(feeds)["y"], *saved.run(None, feeds))} == {
            expected.shape
        }
    assert 116 in widths


def test_a_reversed_slice_starts_at_the_first_cell_at_the_least():
    text = """(float[n] x) => (float[] y) {
        shape = Shape (x) start = Mul (shape, factor) y = Slice (x, start, end, axis, step)
    }"""
    model = parsed(text, factor=[-2], end=[-(2**63)], axis=[0], step=[-1])
    assert load(model).run({"x": [5, 6, 7]})["y"].tolist() == [5]


@pytest.mark.parametrize("shape", [(3 * 10**9,), ("n",)])
@pytest.mark.parametrize(
    ("start", "end", "step", "size"),
    [
        (10**9 - 2, 10**9, 1, 2),
        (-(10**9), 2 * 10**9 + 3, 1, 3),
        (2 * 10**9 + 4, -(10**9), -1, 4),
        (-5, 2**31 - 1, 1, 5),
    ],
)
def test_slices_of_a_very_long_axis(shape, start, end, step, size):
    text = "(uint8[n] x) => (int64[1] size) { y = Slice (x, start, end, axis, step) size = Shape (y) }"
    graph = load(parsed(text, start=[start], end=[end], axis=[0], step=[step]), shapes={"x": shape})
    assert graph.run({"x": np.broadcast_to(np.uint8(0), 3 * 10**9)})["size"].tolist() == [size]


@pytest.mark.parametrize(
    ("operator", "kind", "dtype", "expected"),
    [
        ("ReduceMax", "float", F, -np.inf),
        ("ReduceMin", "float16", np.float16, np.inf),
        ("ReduceLogSumExp", "float", F, -np.inf),
        ("ReduceMax", "int32", np.int32, -(2**31)),
        ("ReduceMin", "bool", bool, True),
    ],
)
def test_extremes_of_an_empty_dynamic_axis(operator, kind, dtype, expected):
    graph = load(parsed(f"({kind}[2, n] x) => ({kind}[] y) {{ y = {operator} (x, axes) }}", 20, axes=[1]))
    assert_close(graph.run({"x": np.zeros((2, 0), dtype)})["y"], np.full((2, 1), expected, dtype), exact=True)
