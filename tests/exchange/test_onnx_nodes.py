"""ONNX's own node tests, for every operator that is supported."""

import re
import warnings

import numpy as np
import pytest

from stridewise.core.dtypes import is_supported

onnx = pytest.importorskip("onnx")

from stridewise.onnx import Backend  # noqa: E402
from stridewise.onnx.operators.registry import CONSTRUCTS, TRANSLATIONS  # noqa: E402
from stridewise.onnx.schemas import function_schema  # noqa: E402

# docs/onnx.md lists these too.
KNOWN_FAILURES = re.compile(
    "|".join(
        [
            "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",  # It counts the overhang.
            "affine_grid_2d.*_expanded",  # Its Squeeze has no axes, and an input's values decide the sizes.
            "training_dropout(_default)?(_mask)?|bernoulli.*",  # They expect the draws of NumPy's generator.
            # These want -1e-17 for our 0.
            "logsoftmax_small_log_probability_(float64_axis_-?.|float(32|64).*_expanded(_ver18)?)",
            "sce_small_loss_float64_.*",
            "attention_4d_causal_fp16_expanded",  # It rounds to float16 in other places.
        ]
    )
)


def is_ordinary(value):
    declared = value.type
    while (kind := declared.WhichOneof("value")) in ("optional_type", "sequence_type"):
        declared = getattr(declared, kind).elem_type
    if kind != "tensor_type":
        return False
    return is_supported(np.dtype(onnx.helper.tensor_dtype_to_np_dtype(declared.tensor_type.elem_type)))


def is_translated(case):
    known, newest = {*TRANSLATIONS, *CONSTRUCTS, "Constant"}, onnx.defs.onnx_opset_version()
    nodes = case.model.graph.node
    return all(not node.domain and (node.op_type in known or function_schema(node.op_type, newest)) for node in nodes)


def ordinary_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    return {
        case.name: case
        for case in cases
        if case.model is not None and all(map(is_ordinary, [*case.model.graph.input, *case.model.graph.output]))
    }


ORDINARY = ordinary_cases()
CASES = list(filter(is_translated, ORDINARY.values()))


def as_array(value):
    if value is None or isinstance(value, list):
        return value and list(map(as_array, value))
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def check(case):
    prepared = Backend.prepare(case.model)
    for inputs, outputs in case.data_sets:
        for got, want in zip(prepared.run(list(map(as_array, inputs))), map(as_array, outputs), strict=True):
            compare(case, got, want)


def compare(case, got, want):
    if want is None or isinstance(want, list):
        assert type(got) is type(want)
        for pair in zip(got or (), want or (), strict=True):
            compare(case, *pair)
        return
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    # ONNX's runner allows bfloat16 the same.
    rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol
    np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=rtol, atol=case.atol)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case):
    if KNOWN_FAILURES.fullmatch(case.name.removeprefix("test_")):
        with pytest.raises((AssertionError, ValueError)):
            check(case)
    else:
        check(case)


def test_nearly_all_pass_whatever_their_operators():
    """Random draws, text, images and the other domains do not count."""
    counted = {
        name
        for name, case in ORDINARY.items()
        if not re.search("bernoulli|randomuniform|training_dropout(?!_zero)|tfidf|image_decoder", name)
        and not any(node.domain for node in case.model.graph.node)
    }
    passed = counted & {case.name for case in CASES if not KNOWN_FAILURES.fullmatch(case.name.removeprefix("test_"))}
    print(f"{len(passed)} of {len(counted)} pass. These do not:", *sorted(counted - passed))
    assert len(passed) >= 0.95 * len(counted)


def test_every_supported_operator_has_a_node_test():
    standard = set(filter(onnx.defs.has, TRANSLATIONS | CONSTRUCTS))
    untested = {"GlobalLpPool", "MaxRoiPool", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform"}
    # These are in test_onnx_control_flow.py.
    untested |= {"ConcatFromSequence", "Optional", "SequenceAt", "SequenceConstruct", "SequenceErase"}
    assert standard - {node.op_type for case in CASES for node in case.model.graph.node} <= untested


def test_onnx_runner_accepts_the_back_end():
    from onnx.backend.test import BackendTest

    BackendTest(Backend).test_cases["OnnxBackendNodeModelTest"]("test_reshape_negative_dim_cpu").debug()
