"""What holds for every dialect: weights convert, functions work on nodes, and no framework is imported."""

import contextlib
import itertools
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.dialects import chainer, convert_weights, nd4j, systemds, tensorflow, torch
from stridewise.dialects.weights import KERNEL_AXES
from stridewise.testing.auditing.calls import RECIPES, find_target
from stridewise.testing.auditing.cases import Case
from stridewise.testing.auditing.draws import Draw, Unfit

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 3, 5, 6))
LAST = np.moveaxis(X, 1, -1)
G = (2, 3, 1, 1, 0, 0)


def assert_nd4j_and_systemds_agree(expected, op, layer, w, sizes, **kind):
    for wf in range(3):
        inputs = [X, convert_weights(w, "torch", f"nd4j_wf{wf}", **kind)]
        assert_allclose(nd4j.execute(op, inputs, [*G, 1, 1, 0, 0, wf])[0], expected)
    matrix, bias = convert_weights(w, "torch", "systemds", **kind), np.zeros((expected.shape[1], 1))
    assert_allclose(layer.forward(X.reshape(2, -1), matrix, bias, *sizes)[0], expected.reshape(2, -1))


def test_converted_weights_give_the_same_convolution():
    w = RNG.standard_normal((4, 3, 2, 3))
    y = torch.conv2d(X, w)
    assert_allclose(chainer.convolution_2d(X, convert_weights(w, "torch", "chainer")), y)
    assert_allclose(
        tensorflow.conv2d(LAST, convert_weights(w, "torch", "tensorflow"), 1, "VALID"), np.moveaxis(y, 1, -1)
    )
    assert_nd4j_and_systemds_agree(y, "conv2d", systemds.conv2d, w, (3, 5, 6, *G))


def test_converted_weights_give_the_same_transposed_convolution():
    w = RNG.standard_normal((3, 4, 2, 3))
    y, filters = torch.conv_transpose2d(X, w), convert_weights(w, "torch", "tensorflow")
    assert_allclose(tensorflow.conv2d_transpose(LAST, filters, (2, 6, 8, 4), 1, "VALID"), np.moveaxis(y, 1, -1))
    assert_nd4j_and_systemds_agree(y, "deconv2d", systemds.conv2d_transpose, w, (3, 5, 6, *G, 0, 0))


def test_converted_weights_give_the_same_depthwise_convolution():
    w, kind = RNG.standard_normal((6, 1, 2, 3)), {"depthwise": True, "multiplier": 2}
    y, filters = torch.conv2d(X, w, groups=3), convert_weights(w, "torch", "tensorflow", **kind)
    assert_allclose(tensorflow.depthwise_conv2d(LAST, filters, [1, 1, 1, 1], "VALID"), np.moveaxis(y, 1, -1))
    assert_nd4j_and_systemds_agree(y, "depthwise_conv2d", systemds.conv2d_depthwise, w, (5, 6, 2, *G), **kind)


@pytest.mark.parametrize("depthwise", [False, True])
def test_conversions_compose(depthwise):
    w, kind = RNG.standard_normal((6, 1 if depthwise else 5, 4, 7)), {"depthwise": depthwise, "multiplier": 2}
    for source, target in itertools.product(KERNEL_AXES, repeat=2):
        given = convert_weights(w, "torch", source, **kind)
        converted = convert_weights(given, source, target, kernel=(4, 7), **kind)
        assert_array_equal(converted, convert_weights(w, "torch", target, **kind), strict=True)
        assert converted.flags.c_contiguous
        assert not np.shares_memory(converted, given)


def test_conversion_asks_for_what_the_source_hides():
    with pytest.raises(ValueError, match=r"pass kernel="):
        convert_weights(np.ones((2, 9)), "systemds", "torch")
    with pytest.raises(ValueError, match=r"must be \(C \* 1, 1"):
        convert_weights(X, "torch", "tensorflow", depthwise=True)


def small_cases(like):
    for seed in itertools.count():
        with contextlib.suppress(Unfit):
            yield Case(find_target(like), Draw(seed, ["float64"], 500, 0), with_gradients=True)


@pytest.mark.parametrize("like", RECIPES)
def test_a_graph_of_any_batch_size_gives_the_eager_answers(like):
    for case in itertools.islice(small_cases(like), 4):
        graph, arrays = sw.Graph(), dict(case.inputs)
        for position, name in enumerate(case.floats):
            shape = arrays[name].shape
            is_batch = position == 0 and not case.draw.choices.get("unbatched") and name != "input1"
            arrays[name] = graph.placeholder(name, (None, *shape[1:]) if is_batch else shape, "float64")
        args, kwargs = case.arguments("forward", arrays)
        results = case.target.reference(*args, **kwargs)
        nodes = results if isinstance(results, tuple | list) else [results]
        expected = list(case.results)
        if "gradient" in case.stages:
            nodes = [*nodes, *graph.gradients(nodes[0], case.floats, case.arrays["dy"])]
            expected += case.reference("gradient")
        feeds = {name: case.inputs[name] for name in case.floats}
        for node, right in zip(nodes, expected, strict=True):
            scale = np.abs(right[np.isfinite(right)]).max(initial=0)
            assert_allclose(node if isinstance(node, int) else node.eval(feeds), right, atol=1e-10 * scale)


def test_no_framework_is_imported():
    code = "import sys, stridewise.dialects; print(*{'torch', 'tensorflow', 'chainer', 'systemds'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_a_remembered_call_lets_no_other_arguments_through():
    x, strides, iargs = np.arange(16.0).reshape(1, 4, 4, 1), [1, 2, 2, 1], [2, 2, 2, 2, 0, 0, 1, 1, 0, 0, 1]
    for _ in range(2):
        assert tensorflow.max_pool(x, 2, strides, "VALID").ravel().tolist() == [5, 7, 13, 15]
        assert nd4j.execute("maxpool2d", [x], iargs)[0].ravel().tolist() == [5, 7, 13, 15]
    assert nd4j.execute("maxpool2d", [-x], iargs)[0].ravel().tolist() == [0, -2, -8, -10]
    strides[1] = iargs[2] = 1
    assert tensorflow.max_pool(x, 2, strides, "VALID").shape == nd4j.execute("maxpool2d", [x], iargs)[0].shape
    assert tensorflow.max_pool(x, 2, strides, "VALID").shape == (1, 3, 2, 1)
    strides[1] = iargs[2] = 1.0
    with pytest.raises(TypeError, match="whole numbers"):
        tensorflow.max_pool(x, 2, strides, "VALID")
    with pytest.raises(TypeError, match="whole numbers"):
        nd4j.execute("maxpool2d", [x], iargs)
