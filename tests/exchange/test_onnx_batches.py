"""`shapes=` frees a batch size that the exporter wrote into the model, or is refused at load."""

import numpy as np
import pytest

from harness import assert_close
from onnx_models import normal, parsed, session

pytest.importorskip("onnx")

from stridewise.onnx import load


def ints(name, *numbers):
    return f"{name} = Constant <value_ints = {list(numbers)}> ()"


def reshaped(*target, source="x", result="y"):
    return f"{ints(f'{result}_shape', *target)} {result} = Reshape ({source}, {result}_shape)"


def model(body, batch=1):
    text = f"(float[{batch}, 6, 2, 4] x) => (float[] y) {{ {body} }}"
    return parsed(text, w=normal(48, 5), token=normal(1, 1, 2, 4), square=normal(4, 4))


SEQUENCE_FIRST = "t = Transpose <perm = [1, 2, 0, 3]> (x)"
FREED = {
    "boxes": reshaped(1, -1, 6),
    "heads": reshaped(1, 2, 3, 2, 4),
    "classifier": f"{reshaped(1, 48, result='flat')} y = Gemm (flat, w)",
    "two ones": reshaped(1, 1, -1),
    "the free size is one": reshaped(1, -1, 48),
    "free batch": reshaped(-1, 1, 48),
    "copied batch": reshaped(0, 1, 48),
    "windows": f"{reshaped(-1, 4, result='a')} b = MatMul (a, square) {reshaped(1, 3, -1, source='b')}",
    "batch inside": f"""{SEQUENCE_FIRST} {reshaped(12, 1, 4, source="t", result="a")}
        y = Transpose <perm = [1, 0, 2]> (a)""",
    "merged inside": f"""{SEQUENCE_FIRST} {reshaped(-1, 4, source="t", result="a")}
        {reshaped(12, 1, 4, source="a", result="b")} y = Transpose <perm = [1, 0, 2]> (b)""",
    "partly computed": f"""s = Shape <start = 3> (x) {ints("front", 1, -1)} t = Concat <axis = 0> (front, s)
        y = Reshape (x, t)""",
    "computed": f"s = Shape <end = 1> (x) {ints('rest', 1, -1)} t = Concat <axis = 0> (s, rest) y = Reshape (x, t)",
    "resize": f'{ints("sizes", 1, 6, 4, 8)} y = Resize (x, "", "", sizes)',
    "class token": "y = Concat <axis = 1> (token, x)",
}
REFUSED = {
    "no batch axis": reshaped(12, 4),
    "batch would land in the free size": reshaped(6, -1),
    "moved batch": f"{SEQUENCE_FIRST} {reshaped(1, 12, 4, source='t')}",
    "moved while merged": f"{SEQUENCE_FIRST} {reshaped(-1, 4, source='t', result='a')} {reshaped(1, -1, source='a')}",
    "squeeze": f"{ints('axes', 0)} y = Squeeze (x, axes)",
    "first sample": "zero = Constant <value_int = 0> () y = Gather (x, zero)",
    "slice": f"{ints('start', 0)} {ints('end', 1)} y = Slice (x, start, end)",
    "flatten": "y = Flatten <axis = 0> (x)",
}


@pytest.mark.parametrize("batch", ["batch", None, 3])
@pytest.mark.parametrize("body", FREED.values(), ids=FREED)
def test_each_sample_gets_its_own_result(body, batch):
    x, peer = normal(3, 6, 2, 4), session(model(body))
    expected = np.concatenate([peer.run(None, {"x": sample[None]})[0] for sample in x])
    assert_close(load(model(body), shapes={"x": (batch, 6, 2, 4)}).run({"x": x})["y"], expected)


@pytest.mark.parametrize("batch", ["batch", 3])
@pytest.mark.parametrize("body", REFUSED.values(), ids=REFUSED)
def test_the_node_that_prevents_it_is_named(body, batch):
    with pytest.raises(ValueError, match=r"batch of 1 cannot be changed: \w+ node 'y'"):
        load(model(body), shapes={"x": (batch, 6, 2, 4)})


@pytest.mark.parametrize("batch", ["batch", 1, 6])
def test_a_declared_batch_of_several(batch):
    x = normal(1 if batch == 1 else 6, 6, 2, 4)
    graph = load(model(reshaped(4, -1, 4), batch=4), shapes={"x": (batch, 6, 2, 4)})
    assert_close(graph.run({"x": x})["y"], x.reshape(len(x), 12, 4), exact=True)


def test_a_slice_of_the_whole_declared_batch_is_refused():
    body = f"{ints('start', 0)} {ints('end', 4)} y = Slice (x, start, end)"
    with pytest.raises(ValueError, match="Slice node 'y'"):
        load(model(body, batch=4), shapes={"x": ("batch", 6, 2, 4)})


def test_the_image_size_may_be_freed_with_it():
    x = normal(2, 6, 3, 5)
    graph = load(model(reshaped(1, 6, -1)), shapes={"x": ("batch", 6, "height", "width")})
    assert_close(graph.run({"x": x})["y"], x.reshape(2, 6, 15), exact=True)
