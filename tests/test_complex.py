"""Given complex numbers, each record's function refuses them, or matches its reference and finite differences."""

import functools
import re
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from test_ops_transformed import check_jvp, check_vmap

import stridewise as sw
from stridewise.core.op import OPS, Op
from stridewise.core.spec import Spec
from stridewise.ops.math.scalar_functions import ON_COMPLEX
from stridewise.testing import check_gradients, validate

from harness import all_records, any_layout, as_list, assert_close

RECORDS = {record.name: record for record in all_records()}
ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "complex.md").read_text(encoding="utf-8")
PROMISED = set(re.findall(r"`(\w+)`", PAGE.partition("## Functions")[2].partition("\n\nAll else")[0]))

# The ops that take complex numbers, but that no record gives any.
NOT_REACHED = {
    **dict.fromkeys(("arange", "size_value"), "it reads no value"),
    **dict.fromkeys(("rounded", "unrounded"), "only ONNX's half-width floats make it"),
    **dict.fromkeys(("by_mode", "named_result", "stop_gradient"), "it hands on an input"),
    **dict.fromkeys(("isnan", "isinf", "isfinite"), "it gives bools, and is tested below with the others"),
    "as_sizes": "it refuses all but integers",
    "resizing_loop": "only ONNX's Loop makes it, and that has no complex tensors",
    "sum_to": "it exists only for unknown sizes, and is tested below",
}


def normal(*shape, seed=0):
    real, imag = np.random.default_rng([seed, *shape]).standard_normal((2, *shape))
    return real + 1j * imag


def check_call(record, case, arrays, rng, is_thorough):
    function, dtype = case.bind(record.function), np.finfo(arrays[0].dtype).dtype
    views = [any_layout(array, rng) for array in arrays]
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("error", np.exceptions.ComplexWarning)
        try:
            results, _ = sw.vjp(lambda *nodes: as_list(function(*nodes)), *views)
        except TypeError as error:
            assert re.search("complex", str(error)), "a refusal must give its cause"
            return False
        wide = [array.astype(np.result_type(array, np.float64)) for array in arrays]
        references = as_list(case.bind(record.reference)(*wide))
    for result, reference in zip(results, references, strict=True):
        assert np.iscomplexobj(result) == np.iscomplexobj(reference)
        assert_close(result, reference, dtype if result.dtype.kind in "fc" else None)
    is_smooth = bool(record.order and all(x.size for x in (*arrays, *results)) and np.isfinite(references[0]).all())
    if is_thorough and is_smooth:
        check_gradients(function, *views, order=min(record.order, 2), samples=6)
    if is_thorough:
        graph = sw.Graph()
        nodes = [graph.placeholder(f"x{i}", array.shape, array.dtype) for i, array in enumerate(arrays)]
        planned = map(graph.lift, as_list(function(*nodes)))
        checks = {y: functools.partial(assert_close, expected=e) for y, e in zip(planned, references, strict=True)}
        validate(graph, dict(zip(nodes, arrays, strict=True)), checks, is_smooth, samples=3)
    return True


@functools.cache
def checked(name):
    """Whether the record takes complex numbers, and a call of each op that was given some, by its names."""
    record, taken, reached, door = RECORDS[name], [], {}, Op.__call__

    def noting(op, *inputs, **options):
        results = door(op, *inputs, **options)
        if any(value.dtype.kind == "c" for value in inputs):
            has_values = all(isinstance(value, np.ndarray) and value.size for value in inputs)
            for key in (op.name, op.label):
                reached[key] = reached.get(key) or (has_values and (op, [x.copy() for x in inputs]))
        return results

    @settings(max_examples=max(2, record.examples // 4), phases=[Phase.generate])
    @given(record.cases, st.integers(0, 2**32))
    def one(case, seed):
        rng = np.random.default_rng(seed)
        reals = case.draw(rng)
        arrays = [np.asarray(real + 1j * imag) for real, imag in zip(reals, case.draw(rng), strict=True)]
        if arrays:
            with mock.patch.object(Op, "__call__", noting):
                taken.append(check_call(record, case, arrays, rng, is_thorough=True))
            chosen = rng.integers(len(arrays))  # One is complex, and the others are real.
            mixed = [z.astype("F") if i == chosen else reals[i].astype("f") for i, z in enumerate(arrays)]
            check_call(record, case, mixed, rng, is_thorough=False)

    one()
    return any(taken), reached


@pytest.mark.parametrize("name", RECORDS)
def test_complex_numbers_are_computed_right_or_refused(name):
    assert checked(name)[0] or name not in PROMISED, "docs/complex.md says that it takes them"


def test_every_op_that_takes_complex_numbers_is_checked_on_them():
    ours = [kind for kind in OPS.values() if kind.__module__.startswith("stridewise.") and kind.is_saved]
    reached = set().union(*(checked(name)[1] for name in RECORDS))
    assert ({kind.name for kind in ours if kind.takes_complex} | ON_COMPLEX) - reached == NOT_REACHED.keys()


@pytest.mark.parametrize("check", [check_jvp, check_vmap])
def test_every_op_transforms_on_them(check):
    calls = {key: call for name in RECORDS for key, call in checked(name)[1].items() if call}
    assert {"multiply", "fft", "gather"} <= calls.keys()
    with np.errstate(all="ignore"), sw.config(exact=True):
        for op, arrays in calls.values():
            check(op, arrays, np.random.default_rng(1))


def test_a_wave_is_stepped_in_a_loop_with_a_foreign_solver():
    @sw.custom_vjp
    def propagated(z):
        return np.fft.ifft(np.fft.fft(np.asarray(z)) * 1j).astype(z.dtype)

    propagated.defvjp(lambda z: (propagated(z), None), lambda _, dy: (dy * -1j,))

    def energy(z, screens):
        def step(state, screen):
            z = propagated(state[0] * np.exp(1j * screen))
            return (z, state[1] + z.sum()), z

        (z, total), _ = sw.scan(step, (z, 0j), screens)
        assert total.dtype == z.dtype
        return abs(total) ** 2 + z.real.sum()

    z, screens = normal(4), normal(3, 4).real
    check_gradients(energy, z, screens, order=1)
    narrow = sw.jit(sw.grad(energy))(z.astype("F"), screens.astype("f"))
    assert narrow.dtype == "F"
    assert_close(narrow, sw.grad(energy)(z, screens))


def test_an_op_refuses_them_unless_it_says_otherwise():
    class Halve(Op):
        name = "halve"
        __hash__, __eq__ = object.__hash__, object.__eq__

        def infer(self, x):
            return Spec(x.shape, x.dtype)

    for x in (normal(2), sw.Graph().placeholder("x", (2,), complex)):
        with pytest.raises(TypeError, match="halve: is defined for real numbers only"):
            Halve()(x)


@pytest.mark.parametrize("name", sorted(name for name in ON_COMPLEX if getattr(np, name) is not np.where))
def test_derivatives_follow_the_principal_branch_in_every_quadrant(name):
    function, z = getattr(np, name), np.outer([0.4, 1.7], [1 + 0.5j, -1 + 0.5j, -1 - 0.5j, 1 - 0.5j])
    operands = [z, z[::-1, ::-1] + 0.25][: function.nin]
    y, _ = sw.vjp(function, *operands)
    assert_close(y, function(*operands))
    if y.dtype.kind == "c":
        check_gradients(function, *operands)


def test_gradients_are_pytorchs():
    torch = pytest.importorskip("torch")

    def loss(xp, z, w, x):
        y = xp.fft.fft(xp.exp(z @ w) * x) / z.conj().sum()
        return (abs(y) ** 2).sum() + xp.angle(z).sum() + y.imag.sum()

    arrays = normal(2, 3), normal(3, 4), normal(4).real
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = torch.autograd.grad(loss(torch, *tensors), tensors)
    gradient = sw.grad(functools.partial(loss, np), (0, 1, 2))
    for f in (gradient, sw.jit(gradient)):
        for ours, theirs, array in zip(f(*arrays), expected, arrays, strict=True):
            assert ours.dtype == array.dtype
            assert_close(ours, theirs.resolve_conj().numpy())


def test_zero_has_no_direction_and_so_no_gradient():
    for function in (np.abs, np.angle, lambda z: np.sign(z).real, np.linalg.norm):
        assert sw.grad(lambda z, f=function: f(z).sum())(np.zeros(2, complex)).tolist() == [0, 0]


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64", "complex64"])
def test_types_are_numpys(dtype):
    x = np.arange(1, 5).astype(dtype)
    for f in (lambda x: x * 1j, lambda x: x + np.complex64(1), lambda x: abs(x + 1j), np.fft.fft, np.angle, np.imag):
        assert sw.jit(f)(x).dtype == f(x).dtype


def test_large_arrays_and_unknown_sizes_take_the_planned_kernels():
    def f(z, gain):
        rolled = np.pad(np.concatenate([z[::2], z.T.reshape(z.shape)]), 1, constant_values=2j)
        return np.fft.irfft(np.fft.fftshift(np.where(rolled.real > 0, rolled, 1j) * gain), axis=0)

    for dtype in (np.complex64, np.complex128):
        graph, z, gain = sw.Graph(), normal(257, 129).astype(dtype), normal(1).astype(dtype)
        nodes = graph.placeholder("z", (None, None), dtype), graph.placeholder("gain", (None,), dtype)
        y = f(*nodes).named("y")
        validate(graph, {"z": z, "gain": gain}, {y: functools.partial(assert_close, expected=f(z, gain))}, samples=2)


def test_a_closed_over_array_is_read_as_it_was():
    weights = normal(64, 64)
    assert_close(sw.grad(lambda z: (z * weights * weights).real.sum())(weights), (weights**2).conj())


def test_a_part_is_a_view_as_in_numpy():
    def f(z):
        z = z * 1
        part = z.imag
        z += 1j
        return part.sum()

    with pytest.raises(TypeError, match="in place"):
        sw.grad(f)(normal(2))


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda z: sw.grad(np.sum)(z), "must return a real float"),
        (lambda z: sw.jit(lambda z: z.astype(float))(z), "would lose the imaginary parts"),
        (lambda z: sw.jit(lambda z: z > 0)(z), "greater: is defined for real numbers only"),
        (lambda z: sw.jacobian(np.exp)(z), "real"),
        (lambda z: sw.jvp(np.exp, [z.real], [z]), "would lose the imaginary parts"),
        (lambda z: sw.jit(np.sort)(z), "complex"),
        (lambda z: sw.relu(z), "relu: x has dtype complex128"),
        (lambda z: sw.vjp(np.abs, z)[1](z), "dy has dtype complex128"),
        (lambda z: (sw.Graph().placeholder("x", (2,)) * 2).eval({"x": z}), "the declared dtype is float32"),
        (lambda z: sw.optim.SGD(0.1).step(z.real, z), "gradient of params has dtype complex128"),
        (lambda z: sw.avg_pool(z[None, None].astype(np.clongdouble), 2), "must hold numbers"),
    ],
)
def test_imaginary_parts_are_never_dropped(call, match):
    with pytest.raises(TypeError, match=match):
        call(normal(2))


def test_an_optimiser_moves_each_part_as_a_parameter():
    z, gradients = normal(3), normal(4, 3)
    whole, split, parts = sw.optim.Adam(0.1, clip_norm=1.0), sw.optim.Adam(0.1, clip_norm=1.0), [z.real, z.imag]
    for gradient in gradients:
        z, parts = whole.step(z, gradient), split.step(parts, [gradient.real, gradient.imag])
    assert_close(z, parts[0] + 1j * parts[1])


def test_a_complex_filter_is_fitted_and_saved(tmp_path):
    graph, x, truth = sw.Graph(), normal(16, 1, 9).astype("F"), normal(1, 1, 3).astype("F")
    w = graph.variable("w", np.zeros_like(truth))
    error = sw.conv(graph.placeholder("x", (None, 1, 9), "F"), w) - graph.placeholder("y", (None, 1, 7), "F")
    data = {"x": x, "y": sw.conv(x, truth)}
    graph.fit((abs(error) ** 2).mean(), data, optimizer=sw.optim.SGD(0.3), epochs=30, progress=False)
    graph.save(tmp_path / "filter.safetensors")
    assert_close(sw.load(tmp_path / "filter.safetensors")["w"].value, truth)


def test_onnx_gets_the_parts(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    graph, mask = sw.Graph(), normal(5).astype("F")
    spectra = sw.stft(graph.placeholder("x", (None, None)), np.hanning(8).astype("f"), 3) * mask
    z = np.einsum("bfk,k->bf", np.log(spectra**2 / mask + 1), mask)
    graph.outputs = abs(np.exp(z / 9)).named("y"), np.fft.irfft(spectra).named("frames")
    sw.onnx.save(graph, tmp_path / "front.onnx")
    feeds = {"x": normal(2, 30).real.astype("f")}
    results = onnxruntime.InferenceSession(tmp_path / "front.onnx").run(None, feeds)
    for got, want in zip(results, graph.run(feeds).values(), strict=True):
        assert_close(got, want)
    with pytest.raises(ValueError, match="no complex inputs or outputs"):
        sw.onnx.save(graph, tmp_path / "front.onnx", z)
    with pytest.raises(ValueError, match="no counterpart of sin for complex"):
        sw.onnx.save(graph, tmp_path / "front.onnx", np.sin(z).real)
