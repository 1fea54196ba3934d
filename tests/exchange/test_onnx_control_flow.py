"""If, Loop and Scan, with sequences and optionals, against ONNX Runtime and in both directions."""

import io

import numpy as np
import pytest

import stridewise as sw
from stridewise.compiler.segments import SegmentedExecutable
from stridewise.testing import validate

from onnx_models import normal, onnx, parsed, session

from stridewise.onnx import Backend, load, save  # isort: skip

ARRAYS = {"zero": 0, "one": 1, "two": 2, "at0": [0], "at1": [1], "yes": True, "w": normal(3), "limit": np.float32(40)}
ARRAYS["unit"] = np.float32(1)
ROWS = "shape = Shape (x) n = Gather (shape, zero)"
POSITIVE = "total = ReduceSum <keepdims = 0> (x) nil = Sub (limit, limit) positive = Greater (total, nil)"


def branches(first, second):
    return f"<then_branch = a () => (float[] p) {{ {first} }}, else_branch = b () => (float[] q) {{ {second} }}>"


def body(inputs, outputs, steps):
    return f"<body = turn (int64 i, bool c{inputs}) => (bool go, {outputs}) {{ {steps} }}>"


def parts(item, place=""):
    steps = f"go = Identity (c) {item} longer = SequenceInsert (s, item{place})"
    turn = body(", seq(float[]) s", "seq(float[]) longer", steps)
    return f"{ROWS} empty = SequenceEmpty () parts = Loop (n, yes, empty) {turn}"


SQUEEZED = f"{ROWS} single = Equal (n, one) s = If (single) {branches('p = Squeeze (x, at0)', 'q = Identity (x)')}"
ROW = "row = Gather (x, i) item = Mul (row, w)"
PREFIX = "k = Unsqueeze (i, at0) end = Add (k, at1) item = Slice (x, at0, end)"

# Each maps x, of shape (n, 3), to y. With it comes the op that its loop must become.
MODELS = {
    "branch on data": (f"{POSITIVE} y = If (positive) {branches('p = Mul (x, w)', 'q = Tanh (x)')}", "cond"),
    "branches of two sizes": (
        f"{POSITIVE} y = If (positive) {branches('p = Concat <axis = 0> (x, x)', 'q = Slice (x, at0, at1)')}",
        "cond",
    ),
    "ranks that meet again": (f"{SQUEEZED} t = Mul (s, w) u = Tanh (t) y = Reshape (u, shape)", "cond"),
    "branch on sizes for a size": (
        f"""{ROWS} big = Greater (n, two) k = If (big) <then_branch = a () => (int64[] p) {{ p = Identity (at1) }},
        else_branch = b () => (int64[] q) {{ q = Add (at1, at1) }}> y = Slice (x, at0, k, at1)""",
        None,
    ),
    "counted": (
        f"{ROWS} last, y = Loop (n, yes, w) "
        + body(
            ", float[] h",
            "float[] g, float[] row",
            "go = Identity (c) r = Gather (x, i) g = Add (h, r) row = Mul (g, h)",
        ),
        "scan",
    ),
    "until large": (
        'last, y = Loop ("", yes, w) '
        + body(
            ", float[] h",
            "float[] g, float[] row",
            "m = Abs (h) g = Add (m, unit) top = ReduceMax <keepdims = 0> (g) go = Less (top, limit) row = Mul (x, g)",
        ),
        "while_loop",
    ),
    "moving slice": (
        f"{ROWS} more = Add (n, two) y = Loop (more, yes, w) "
        + body(
            ", float[] h",
            "float[] g",
            """go = Identity (c) k = Unsqueeze (i, at0) end = Add (k, at1) cut = Slice (x, k, end)
            sum = ReduceSum <keepdims = 0> (cut, at0) t = Tanh (h) g = Add (t, sum)""",
        ),
        "scan",
    ),
    "growing": (
        f"{ROWS} y = Loop (n, yes, x) "
        + body(
            ", float[] h", "float[] g", "go = Identity (c) m = ReduceMean <axes = [0]> (h) g = Concat <axis = 0> (m, h)"
        ),
        "resizing_loop",
    ),
    "rows that values size": (
        f"{ROWS} y = Loop (n, yes) "
        + body(
            "", "float[] cut", "go = Identity (c) k = Unsqueeze (i, at0) end = Add (k, at1) cut = Slice (x, k, end)"
        ),
        "resizing_loop",
    ),
    "appending": (
        parts(ROW) + " y = ConcatFromSequence <axis = 1, new_axis = 1> (parts)",
        "scan",
    ),
    "inserting in front": (
        parts(ROW, ", zero") + " y = ConcatFromSequence <axis = 0> (parts)",
        "resizing_loop",
    ),
    "ragged": (
        parts(PREFIX)
        + """ longer_still = SequenceInsert (parts, x, one) fewer = SequenceErase (longer_still, zero)
        all = ConcatFromSequence <axis = 0> (fewer) first = SequenceAt (parts, zero) y = Add (all, first)""",
        "resizing_loop",
    ),
    "split and map": (
        """parts = SplitToSequence (x, two) mapped = SequenceMap (parts, w)
        <body = f (float[] part, float[] v) => (float[] z) { e = Mul (part, v) z = Softmax <axis = 0> (e) }>
        y = ConcatFromSequence <axis = 0> (mapped)""",
        "resizing_loop",
    ),
    "unbinding": (
        """rows = SplitToSequence <keepdims = 0> (x, one) columns = SplitToSequence <keepdims = 0, axis = 1> (x, one)
        a = ConcatFromSequence <axis = 0> (rows) b = ConcatFromSequence <axis = 0> (columns) y = Mul (a, b)""",
        None,
    ),
    "optional": (
        f"""{POSITIVE} maybe = If (positive) <then_branch = a () => (optional(float[]) p) {{ p = Optional (x) }},
        else_branch = b () => (optional(float[]) q) {{ q = Optional <type = float[]> () }}>
        has = OptionalHasElement (maybe) y = If (has) {branches("p = OptionalGetElement (maybe)", "q = Neg (x)")}""",
        "cond",
    ),
    "scan": (
        """last, y = Scan (w, x, x) <num_scan_inputs = 2, scan_input_directions = [1, 0], scan_output_axes = [-1],
        scan_output_directions = [1], body = f (float[] h, float[] a, float[] b) => (float[] g, float[] row)
        { t = Mul (h, a) g = Add (t, b) row = Tanh (g) }>""",
        "scan",
    ),
    "nested": (
        f"{ROWS} y = Loop (n, yes, w) "
        + body(
            ", float[] h",
            "float[] g",
            f"""go = Identity (c) odd = Mod (i, two) is_odd = Cast <to = 9> (odd) r = Gather (x, i)
            u = If (is_odd) {branches("p = Mul (h, r)", "q = Add (h, r)")}
            g = Loop (i, yes, u) <body = inner (int64 j, bool d, float[] v) => (bool on, float[] z)
            {{ on = Identity (d) z = Sin (v) }}>""",
        ),
        "scan",
    ),
}
FEEDS = [abs(normal(5, 3)), -abs(normal(1, 3)), normal(2, 3)]


def model_of(steps):
    return parsed(f"(float[rows, 3] x) => (float[] y) {{ {steps} }}", **ARRAYS)


def exported(graph, **options):
    save(graph, buffer := io.BytesIO(), **options)
    return onnx.load_from_string(buffer.getvalue())


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=2e-5, atol=2e-6, strict=True)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_runs_and_is_saved_both_ways(name, tmp_path):
    steps, op = MODELS[name]
    model = model_of(steps)
    graph = load(model)
    controls = {node.call.op.name for node in graph.nodes.values() if hasattr(node.call.op, "functions")}
    assert controls == ({op} - {None})
    graph.save(tmp_path / "own.safetensors")
    written = exported(graph)
    reference, theirs, graphs = (
        session(model),
        session(written),
        [graph, sw.load(tmp_path / "own.safetensors"), load(written)],
    )
    for x in FEEDS:
        (expected,) = reference.run(None, {"x": x})
        assert_close(theirs.run(None, {"x": x})[0], expected)
        for each in graphs:
            assert_close(each.run({"x": x})["y"], expected)
    with sw.config(optimize=False):
        assert_close(graph.run({"x": x})["y"], expected)


@pytest.mark.parametrize("name", [name for name, (_, op) in MODELS.items() if op != "resizing_loop"])
def test_gradients(name):
    graph = load(model_of(MODELS[name][0]))
    validate(graph, {"x": FEEDS[2]})


def test_a_loop_that_resizes_says_that_it_has_no_gradient():
    with pytest.raises(TypeError, match="no gradient if the sizes"):
        load(model_of(MODELS["growing"][0])).gradients("y", "x")


def test_a_body_whose_sizes_stay_the_same_is_run_whole(monkeypatch):
    turns, call = [], SegmentedExecutable.__call__
    monkeypatch.setattr(
        SegmentedExecutable, "__call__", lambda *args, **kwargs: turns.append(0) or call(*args, **kwargs)
    )
    model, x = model_of(MODELS["moving slice"][0]), normal(200, 3)
    assert_close(load(model).run({"x": x})["y"], session(model).run(None, {"x": x})[0])
    assert len(turns) == 3  # The first, and the two whose slices are empty.


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_the_bounds_of_a_moving_slice(step):
    steps = "go = Identity (c) a = Gather (starts, i) b = Gather (ends, i) cut = Slice (x, a, b, at0, step) "
    steps += "g = Concat <axis = 0> (h, cut)"
    starts, ends = np.meshgrid(*[[-(2**63), -9, -4, -1, 0, 2, 4, 9]] * 2)
    text = f"(float[4, 3] x) => (float[] y) {{ y = Loop (n, yes, x) {body(', float[] h', 'float[] g', steps)} }}"
    model = parsed(text, **ARRAYS, n=64, starts=starts.reshape(-1, 1), ends=ends.reshape(-1, 1), step=[step])
    feeds = {"x": normal(4, 3)}
    assert_close(load(model).run(feeds)["y"], session(model).run(None, feeds)[0])


def test_a_rank_that_depends_on_a_size():
    model = model_of(f"{SQUEEZED} y = Tanh (s)")
    assert_close(load(model).run({"x": FEEDS[1]})["y"], np.tanh(FEEDS[1][0]))
    with pytest.raises(ValueError):
        load(model).run({"x": FEEDS[0]})
    assert_close(load(model, shapes={"x": (5, 3)}).run({"x": FEEDS[0]})["y"], np.tanh(FEEDS[0]))
    assert_close(Backend.prepare(model).run(FEEDS[0])[0], np.tanh(FEEDS[0]))


def test_a_branch_that_cannot_be_built_fails_only_if_it_is_taken():
    graph = load(model_of(f"{POSITIVE} y = If (positive) {branches('p = Neg (x)', 'q = Transpose <perm = [0]> (x)')}"))
    for run in (lambda x: graph.run({"x": x})["y"], lambda x: session(exported(graph)).run(None, {"x": x})[0]):
        assert_close(run(FEEDS[0]), -FEEDS[0])
        with pytest.raises(Exception, match=r"false condition.*must name each axis|out of data bounds"):
            run(FEEDS[1])


def test_sequences_as_inputs_and_outputs():
    text = "(seq(float[]) xs, optional(float[2]) b) => (seq(float[]) ys, bool has) { ys = SequenceErase (xs, zero) "
    model = parsed(text + "has = OptionalHasElement (b) }", zero=0)
    with pytest.raises(ValueError, match="list of its items' shapes"):
        load(model)
    results = load(model, shapes={"xs": [(1,), (None, 2)], "b": None}).run({"xs[0]": [1], "xs[1]": [[2, 3]]})
    assert {name: y.tolist() for name, y in results.items()} == {"ys[0]": [[2, 3]], "has": False}
    ys, has = Backend.prepare(model).run([[normal(1), normal(2), normal(3)], normal(2)])
    assert has and [y.tolist() for y in ys] == [normal(2).tolist(), normal(3).tolist()]


def test_each_turn_draws_anew():
    steps = "go = Identity (c) r = RandomUniform <shape = [3]> ()"
    y = load(model_of(f"y = Loop (two, yes) {body('', 'float[] r', steps)}")).run({})["y"]
    assert len(set(y.flat)) == 6


def test_the_lengths_of_an_old_scan():
    text = """(int64[2] lengths, float[2, 3] h, float[2, 4, 3] x) => (float[2, 3] last, float[2, 4, 3] y) {
        last, y = Scan (lengths, h, x) <num_scan_inputs = 1, directions = [1],
        body = f (float[3] s, float[3] a) => (float[3] g, float[3] row) { g = Add (s, a) row = Mul (s, a) }> }"""
    model, feeds = parsed(text, opset=8), {"lengths": np.array([4, 2]), "h": normal(2, 3), "x": normal(2, 4, 3)}
    for got, expected in zip(load(model).run(feeds).values(), session(model).run(None, feeds), strict=True):
        assert_close(got, expected)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("s = SequenceConstruct (x) y = Neg (s)", "'s' is a sequence or an optional"),
        ("s = SequenceConstruct (x) y = SequenceAt (s, one)", "position 1 is out of range"),
        ("y = SequenceAt (x, one)", "must be a sequence"),
        (f"y = Loop (two, yes, x) {body('', 'float[] g', 'go = Identity (c) g = Neg (x)')}", "must take 3 inputs"),
        (
            f"y = Loop (two, yes, x) {body(', float[] h', 'float[] g', 'go = Identity (c) g = Unsqueeze (h, at0)')}",
            "ranks",
        ),
    ],
)
def test_a_mistake_is_named(steps, message):
    with pytest.raises(ValueError, match=message):
        load(model_of(steps))


def recurrence(xs, w):
    def step(h, x):
        h = sw.cond(x.sum() > 0, lambda: np.tanh(h * w + x), lambda: h / 2)
        return h, h * x

    return sw.scan(sw.checkpoint(step), np.zeros_like(xs.sum(0)), xs, reverse=True)[1]


def halvings(xs, w):
    return sw.while_loop(lambda v: np.square(v).sum() > 0.5, lambda v: v * np.tanh(w) / 2, xs)


@pytest.mark.parametrize("f", [recurrence, halvings])
@pytest.mark.parametrize(("shape", "opset"), [((4, 3), 13), ((None, None), None)])
def test_our_own_loops_and_their_gradients_are_written(f, shape, opset):
    g = sw.Graph()
    x, w = g.placeholder("x", shape), g.variable("w", np.float32(0.75))
    g.outputs = [y := f(x, w), *g.gradients(y, x)]
    theirs = session(exported(g, opset=opset))
    for xs in [normal(4, 3), *([] if opset else [normal(0, 2)])]:
        for got, expected in zip(theirs.run(None, {"x": xs}), g.run({"x": xs}).values(), strict=True):
            assert_close(got, expected)
