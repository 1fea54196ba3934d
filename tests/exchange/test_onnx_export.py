"""Every enrolled op is saved so that ONNX Runtime, and loading again, give its results; or is refused by name."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stridewise as sw

from harness import all_records, as_list, assert_close
from onnx_models import normal, session
from records import linear_algebra

pytest.importorskip("onnxruntime")

from stridewise.onnx import load, save

NEWEST = 24  # Not ONNX's newest, which ONNX Runtime takes only some months later.
REFUSED = {"conv_weight_grad", "cumprod", "dropout", "grey_dilation", "grey_erosion", "saturate", "spline_filter"}
LACKING = re.compile(r"ctc_states|polyphase|correlate|(separable|box)_filter")  # Ops.
FACTORIZING = {record.name for record in linear_algebra.RECORDS if record.cpu_only}


def recorded(function, arrays, unknown):
    graph = sw.Graph()
    shapes = [array.shape for array in arrays]
    if unknown and shapes:
        shapes[0] = (None,) * len(shapes[0])
    inputs = [graph.placeholder(f"in{number}", shape) for number, shape in enumerate(shapes)]
    graph.outputs = [graph.lift(result) for result in as_list(function(*inputs))]
    return graph


@pytest.mark.parametrize("unknown", [False, True], ids=["fixed", "unknown"])
@pytest.mark.parametrize("record", all_records(), ids=lambda record: record.name)
def test_saved_ops_give_the_same_results(record, unknown, tmp_path):
    path = tmp_path / "op.onnx"

    @settings(max_examples=record.examples // 4 + 1)
    @given(record.cases, st.integers(0, 99), st.sampled_from([13, 15, 17, 21, NEWEST]))
    def check(case, seed, opset):
        arrays = case.draw(np.random.default_rng(seed), np.float32)
        feeds = {f"in{number}": array for number, array in enumerate(arrays)}
        try:
            graph = recorded(case.bind(record.function), arrays, unknown)
        except (TypeError, ValueError):
            if not unknown:
                raise
            graph = recorded(case.bind(record.function), arrays, unknown=False)  # The op needs these sizes.
        if record.name in REFUSED:
            with pytest.raises(ValueError, match=f"'{record.name}.*no counterpart"):
                save(graph, path)
            return
        if record.name in FACTORIZING or any(LACKING.fullmatch(call.op.name) for call in graph.calls if call.op):
            with pytest.raises(
                ValueError, match=f"no counterpart of (solve|cholesky|slogdet|eig|svd|pinv|{LACKING.pattern})"
            ):
                save(graph, path)
            return
        if record.name == "roi_align_max" and arrays[0].ndim == 3:
            with pytest.raises(ValueError, match="only on two spatial axes"):
                save(graph, path)
            return
        save(graph, path)
        compare(graph, arrays, feeds)
        opset = min(opset, 21) if record.name.startswith("roi_") else opset  # ONNX Runtime lacks their later versions.
        try:
            save(graph, path, opset=opset)
        except ValueError as error:
            assert opset < 19 and re.search(f"opset {opset} lacks .*, which '.*' needs", str(error))
        else:
            compare(graph, arrays, feeds)

    def compare(graph, arrays, feeds):
        expected = graph.run(feeds)
        loaded = load(path)
        feeds = {name: feeds[name] for name in loaded.placeholders}
        runs = [loaded.run(feeds)]
        if record.name == "col2im" or all(
            array.ndim <= 5 for array in arrays
        ):  # ONNX Runtime has kernels for three spatial axes.
            runs.append(dict(zip(expected, session(path).run(list(expected), feeds), strict=True)))
        for results in runs:
            for name, want in expected.items():
                assert results[name].dtype == want.dtype
                assert_close(results[name], want)

    check()


CUTS = {
    "flip": lambda x: x[::-1],
    "tail": lambda x: x[-2:],
    "backwards": lambda x: x[3:0:-2],
    "backwards from before the start": lambda x: x[-5::-1],
    "roll": lambda x: np.roll(x, 1, 0),
}


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_cuts_of_an_unknown_length(cut, tmp_path):
    graph = sw.Graph()
    cut(graph.placeholder("x", (None,))).named("y")
    save(graph, tmp_path / "cut.onnx")
    runtime, loaded = session(tmp_path / "cut.onnx"), load(tmp_path / "cut.onnx")
    for x in (np.arange(length, dtype=np.float32) for length in (1, 4, 7)):
        assert runtime.run(None, {"x": x})[0].tolist() == loaded.run({"x": x})["y"].tolist() == cut(x).tolist()


def test_an_input_gradient_can_be_saved(tmp_path):
    graph = sw.Graph()
    x, gain = graph.placeholder("x", (None, 2, None, None)), graph.placeholder("gain", (None, 1, 1, 1))
    hidden = sw.relu(sw.conv(x[..., 1:], normal(3, 2, 3, 3), stride=2, padding="same")) * gain
    graph.outputs = graph.gradients(sw.max_pool(hidden, 2, ceil_mode=True) ** 2, [x, gain])
    save(graph, tmp_path / "saliency.onnx")
    for feeds in ({"x": normal(2, 2, 7, 9), "gain": normal(rows, 1, 1, 1)} for rows in (1, 2)):
        results = session(tmp_path / "saliency.onnx").run(None, feeds)
        for got, want in zip(results, graph.run(feeds).values(), strict=True):
            assert_close(got, want)


@pytest.mark.parametrize("pool", [sw.max_pool, sw.avg_pool, sw.lp_pool])
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_windows_that_hold_only_padding(pool, ceil_mode, tmp_path):
    graph, x = sw.Graph(), normal(1, 1, 4)
    y = pool(graph.placeholder("x", x.shape), 1, padding=2, ceil_mode=ceil_mode)
    save(graph, tmp_path / "pool.onnx")
    assert_close(session(tmp_path / "pool.onnx").run(None, {"x": x})[0], y.eval({"x": x}))


@pytest.mark.parametrize("length", [4, None])
@pytest.mark.parametrize(("stride", "padding"), [(1, 0), (1, 1), (2, 0), (2, 4)])
def test_output_padding_beyond_the_stride(stride, padding, length, tmp_path):
    graph, feeds = sw.Graph(), {"x": normal(1, 2, 4)}
    x, window = graph.placeholder("x", (1, 2, length)), {"stride": stride, "padding": padding, "dilation": 4}
    y = sw.conv_transpose(x, normal(2, 3, 2), normal(3), output_padding=3, **window).named("y")
    save(graph, tmp_path / "up.onnx")
    assert_close(session(tmp_path / "up.onnx").run(None, feeds)[0], y.eval(feeds))
    assert_close(load(tmp_path / "up.onnx").run(feeds)["y"], y.eval(feeds))
