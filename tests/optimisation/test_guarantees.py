"""The traps that an optimiser can fall into, and that the optimisations do take place."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from optimisation.networks import assert_optimising_changes_nothing

import stridewise as sw
from stridewise.backends.cpu.lowerings.convolution import Packer
from stridewise.backends.cpu.native import native
from stridewise.backends.cpu.plans.executable import CpuExecutable
from stridewise.cli.profile import profile
from stridewise.compiler.executables import MAX_PLANS

BORDER = ((0, 0), (0, 0), (1, 1), (2, 1))


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


class Case:
    def __init__(self):
        self.graph = g = sw.Graph()
        self.x, self.image = g.placeholder("x", (None, 8, None, None)), normal(2, 8, 6, 7)
        self.w, self.scale = g.variable("w", normal(8, 8, 3, 3) / 8), g.variable("scale", normal(8, 1, 1))

    def conv(self, x, padding=1):
        return sw.conv(x, self.w, padding=padding)

    def block(self):
        return sw.relu(self.conv(sw.hard_swish(self.conv(self.x) * self.scale)) + self.x)

    def check(self, *outputs, image=None):
        """The labels of the steps that ran, once their results have been checked."""
        image = self.image if image is None else image
        assert_optimising_changes_nothing(self.graph, {self.x: image}, outputs, 2e-5)
        return [step.label for step in profile(outputs, {self.x: image}, runs=1).steps]


@pytest.fixture
def case():
    return Case()


@pytest.fixture
def packs(monkeypatch):
    """Grows by one for each array of weights that is packed."""
    packed, pack = [], Packer.pack
    monkeypatch.setattr(Packer, "pack", lambda packer, w: packed.append(w.shape) or pack(packer, w))
    return packed


@pytest.mark.parametrize(("channels", "size", "stride"), [(512, 7, 1), (512, 14, 2), (256, 28, 2)])
def test_heavy_weights_are_kept_at_about_three_times_their_size_at_most(monkeypatch, channels, size, stride):
    kept, pack = [], Packer.pack
    monkeypatch.setattr(Packer, "pack", lambda packer, w: kept.append(pack(packer, w)) or kept[-1])
    w, x = normal(channels, channels, 3, 3), normal(8, channels, size, size)
    sw.jit(lambda x: sw.conv(x, w, stride=stride, padding=1))(x)
    (packed,) = kept
    assert packed.nbytes <= 1.05 * max(3 * w.nbytes, 10 << 20)  # Rows are padded to odd cache lines.


def test_padding_batch_norm_residual_and_activation_become_one_convolution(case):
    vectors = [case.graph.variable(f"v{n}", 1 + abs(normal(8)) * n) for n in range(4)]
    y = sw.batch_norm(case.conv(np.pad(case.x, ((0, 0), (0, 0), (1, 1), (1, 1))), padding=0), *vectors)
    assert case.check(sw.relu(y + case.x)) == ["conv+add+relu"]


def test_a_network_has_no_transposes_inside(case):
    y = sw.relu(case.conv(case.x))
    y = np.concatenate([y * sw.sigmoid(y.mean((2, 3), keepdims=True)), sw.max_pool(y, 3, stride=1, padding=1)], 1)
    y = case.conv(sw.upsample(y[:, 4:12], 2))
    (dw,) = case.graph.gradients((y * y).sum(), [case.w])
    assert "transpose" not in case.check(y)
    assert case.check(dw).count("transpose") <= 1  # y is also summed as the user laid it out.


def test_only_a_vector_for_the_columns_becomes_the_bias_of_a_matrix_product(case):
    bias, tokens = case.graph.variable("bias", normal(5)), case.x.reshape(-1, 6, 8)
    product = tokens @ normal(8, 5)
    for _ in range(2):
        assert case.check(bias + product)[-1] == "matmul"
        bias.value = 1 - 2 * bias.value
    assert case.check(sw.relu(product + bias[None]))[-1] == "matmul+relu"
    assert case.check(product + normal(6, 1))[-1] == "matmul+add"
    assert case.check(product + tokens[0, 0, :5])[-1] == "matmul"
    assert case.check(product + bias, product)[-2:] == ["matmul", "add"]
    assert case.check(product + bias.reshape(1, 1, 1, 5))[-2:] == ["matmul", "add"]


@pytest.mark.parametrize("flipped", [False, True])
def test_a_matrix_that_changes_with_each_run_takes_a_bias_and_an_epilogue(case, flipped):
    tokens = case.x.reshape(-1, 8)
    matrix = (normal(5, 8) * tokens[0]).T if flipped else normal(8, 5) * tokens[0, :5]
    assert case.check(sw.relu(tokens @ matrix + tokens[0, :5]))[-1] == "matmul+relu"
    assert case.check(sw.relu(tokens[:1].reshape(1, 8) @ matrix))[-2:] == ["matmul", "relu"]


def test_a_function_of_a_kept_array_is_computed_twice_and_not_stored(case):
    curve = np.tanh(case.x * 2)
    assert case.check(curve * case.x, curve + 1) == ["multiply+tanh+multiply", "multiply+tanh+add"]
    assert case.check(curve * case.x, curve + 1, curve - 1)[0] == "multiply+tanh"


def test_a_reshape_does_not_part_a_product_from_its_epilogue(case):
    image = np.moveaxis(sw.max_pool(case.conv(case.x), 1), 1, -1)
    mixed = (image.reshape(-1, 8) @ normal(8, 8)).reshape(image.shape)
    assert case.check(np.tanh(mixed * normal(1, 1, 8) + image))[-1] == "matmul+multiply+add+tanh"
    assert case.check(mixed * normal(7, 1))[-2:] == ["matmul", "multiply"]
    assert case.check(mixed.reshape(-1, 2, 4) + normal(4))[-2:] == ["matmul", "add"]
    tokens = sw.relu(image.reshape(-1, 8) @ normal(8, 8))
    assert case.check(sw.silu(tokens.reshape(image.shape)))[-1] == "matmul+relu+sigmoid+multiply"
    assert case.check(sw.relu(mixed), mixed)[-2:] == ["matmul", "relu"]


@pytest.mark.parametrize(
    "activate", [lambda y: y * np.tanh(np.logaddexp(y, 0)), lambda y: np.where(y > 0, y, np.expm1(y))]
)
def test_mish_and_elu_are_epilogues(case, activate):
    assert len(case.check(activate(case.conv(case.x)))) == 1


def test_a_zero_pad_stays_before_a_max_pool(case):
    y = sw.max_pool(np.pad(-abs(case.conv(case.x)) - 1, BORDER), 3, stride=1)
    case.check(y)
    assert y.eval({"x": case.image})[0, 0, 0, 0] == 0


@pytest.mark.parametrize("options", [{"constant_values": 2}, {"mode": "reflect"}])
def test_only_zeros_fold_into_a_window(case, options):
    assert "pad" in case.check(case.conv(np.pad(case.x, BORDER, **options)))


def test_a_shift_does_not_cross_padding(case):
    case.check(case.conv(case.x * case.scale + 5))
    case.check(case.conv(np.pad(case.x, BORDER) * case.scale + 5, padding=0))
    case.check(case.conv(np.pad(case.x + 5, BORDER), padding=0))
    case.check(np.pad(case.conv(case.x), BORDER) + case.scale)


def test_a_large_shift_before_a_convolution_keeps_its_digits(case):
    case.check(case.conv(case.x - 4096, padding=0), image=case.image + 4096)


def test_a_scale_that_varies_over_space_is_not_folded(case):
    case.check(case.conv(case.x) * normal(8), image=normal(1, 8, 8, 8))


def test_an_output_or_a_second_reader_sees_the_value_before_fusion(case):
    y = case.conv(case.x)
    scaled = y * case.scale
    case.check(y, sw.relu(scaled))
    case.check(scaled, sw.relu(scaled))
    case.check(case.conv(sw.relu(scaled)) + sw.max_pool(scaled, 1) + y)
    case.check(sw.relu(y), y.reshape(-1), y.T)


def test_an_unknown_size_may_turn_out_to_be_broadcast_or_not_to_fit(case):
    other = case.graph.placeholder("other", (None, None, None, None))
    y = sw.relu(case.conv(case.x) + other).named("y")
    for image, shape in [(case.image, (1, 1, 6, 1)), (normal(1, 8, 1, 1), (3, 8, 4, 5)), (case.image, (2, 8, 6, 7))]:
        assert_optimising_changes_nothing(case.graph, {"x": image, "other": normal(*shape)}, [y], 2e-5)
    with pytest.raises(ValueError, match=r"\(2, 8, 6, 7\) and \(2, 3, 6, 7\)"):
        y.eval({"x": case.image, "other": normal(2, 3, 6, 7)})


def test_an_epilogue_checks_an_operand_of_unknown_size(case):
    gain = case.graph.placeholder("gain", (None, 1, 1))
    y = case.conv(case.x) * gain
    assert_optimising_changes_nothing(case.graph, {"x": case.image, "gain": normal(1, 1, 1)}, [y], 2e-5)
    with pytest.raises(ValueError, match="cannot be broadcast"):
        y.eval({"x": case.image, "gain": normal(5, 1, 1)})


def test_nan_reaches_only_its_windows_through_an_epilogue():
    g, image = sw.Graph(), normal(1, 32, 24, 24)
    x = g.placeholder("x", image.shape)
    y = sw.relu(sw.conv(x, g.variable("w", normal(32, 32, 3, 3)), padding=1) * 2 + np.nan_to_num(image))
    image[0, 3, 10, 10] = np.nan
    assert_optimising_changes_nothing(g, {"x": image}, [y], 5e-5)
    assert np.isnan(y.eval({"x": image})).sum() == 9 * 32


def test_weights_are_packed_once_and_again_after_an_assignment(case, packs):
    y = case.block()
    case.check(y)
    case.check(y, image=case.image[:1])
    case.check(y * 2)
    assert len(packs) == 2
    case.scale.value = case.scale.value + 1
    case.check(y)
    assert len(packs) == 3
    case.w.value = -case.w.value
    case.check(y * 2)
    case.check(y)
    assert len(packs) == 5


def test_an_edit_in_place_is_refused(case):
    case.check(y := case.block())
    with pytest.raises(ValueError, match="read-only"):
        case.w.value[0] = 0
    derived = (case.w * 2).eval()
    derived[...] = 0
    np.testing.assert_array_equal((case.w * 2).eval(), case.w.value * 2)
    case.check(y)


def test_results_belong_to_the_caller(case):
    y = case.block()
    outputs = [y, y.reshape(-1), y[0], sw.stop_gradient(case.x), case.w.reshape(-1), case.w * 2, y.shape[0] * case.w]
    first = case.graph.run({"x": case.image}, outputs)
    kept = {name: value.copy() for name, value in first.items()}
    for value in case.graph.run({"x": -case.image}, outputs).values():
        value[...] = np.nan
    np.testing.assert_equal(first, kept)
    np.testing.assert_equal(case.graph.run({"x": case.image}, outputs), kept)


def test_feeds_may_have_any_layout(case):
    y = case.block() + case.x.reshape(-1).sum()
    expected = y.eval({"x": case.image})
    for image, _ in sw.testing.layouts(case.image):
        np.testing.assert_array_equal(y.eval({"x": image}), expected)


def test_threads_share_a_graph(case):
    y = case.block()
    images = [normal(1 + n % 2, 8, 20 + n % 3, 30) + n for n in range(12)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda image: y.eval({"x": image}), images * 10))
    np.testing.assert_equal(found, [y.eval({"x": image}) for image in images] * 10)


def test_an_assignment_is_seen_while_other_threads_run(case):
    y = case.conv(case.x) * case.scale
    plain = case.conv(case.x).eval({"x": case.image})
    with ThreadPoolExecutor(3) as pool:
        others = [pool.submit(y.eval, {"x": case.image}) for _ in range(300)]
        for factor in range(1, 30):
            case.scale.value = np.full((8, 1, 1), factor)
            np.testing.assert_allclose(y.eval({"x": case.image}) / factor, plain, atol=1e-4)
    assert all(other.result().shape == plain.shape for other in others)


def test_plans_are_bounded_and_die_with_the_graph():
    case = Case()
    y = case.block()
    plans = []
    for width in range(1, MAX_PLANS + 9):
        feeds = {case.x: normal(1, 8, 3, width)}
        y.eval(feeds)
        plans.append(weakref.ref(case.graph.runner.executable([y], feeds, False)))
    gc.collect()
    assert sum(plan() is not None for plan in plans) == MAX_PLANS
    del case, y, feeds
    gc.collect()
    assert not any(plan() for plan in plans)


def test_a_saved_graph_is_the_users(case, tmp_path):
    y = case.block()
    case.graph.save(tmp_path / "before")
    case.check(y)
    case.graph.save(tmp_path / "after")
    before, after = (sw.load(tmp_path / name) for name in ("before", "after"))
    assert str(before.summary()) == str(after.summary()) == str(case.graph.summary())
    np.testing.assert_array_equal(after["w"].value, case.w.value)


def test_an_exported_model_is_the_users(case, tmp_path):
    pytest.importorskip("onnx")
    case.graph.outputs = [y := case.block()]
    sw.onnx.save(case.graph, tmp_path / "before")
    case.check(y)
    sw.onnx.save(case.graph, tmp_path / "after")
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()


def test_an_assignment_frees_the_weights_that_other_sizes_were_bound_to(case):
    y, old = case.block(), weakref.ref(case.w.value.base if case.w.value.base is not None else case.w.value)
    for width in (5, 60):
        y.eval({"x": normal(1, 8, 60, width)})
    case.w.value = -case.w.value
    (y * 2).eval({"x": case.image})
    assert old() is None


def test_fit_and_jit_run_the_optimised_steps(case, monkeypatch):
    ran, run = [], CpuExecutable.__call__
    monkeypatch.setattr(
        CpuExecutable, "__call__", lambda self, feeds: ran.append(self.buffers.steps) or run(self, feeds)
    )

    def loss(w, x):
        return np.square(sw.relu(sw.conv(sw.relu(sw.conv(x, w, padding=1)), w, padding=1) + x)).sum()

    case.graph.fit(loss(case.w, case.x), {"x": case.image}, optimizer=sw.optim.SGD(1e-4), progress=False)
    sw.jit(sw.value_and_grad(loss))(case.w.value, case.image)
    fitted, jitted = ([step.op.label for step in steps] for steps in ran)
    assert fitted == jitted and "conv+add+relu" in fitted


def test_without_optimisation_a_run_gives_the_bits_of_eager_calls(case):
    w, scale = case.w.value, case.scale.value
    expected = sw.relu(sw.conv(sw.hard_swish(sw.conv(case.image, w, padding=1) * scale), w, padding=1) + case.image)
    with sw.config(optimize=False):
        np.testing.assert_array_equal(case.block().eval({"x": case.image}), expected)


def test_a_gradient_reuses_the_forward_max_pool(case):
    y = sw.max_pool(case.conv(case.x), 2)
    assert case.check(y, *case.graph.gradients((y * y).sum(), [case.w])).count("max_pool") == 1


def test_live_values_never_overlap_in_the_arena():
    rng, count = np.random.default_rng(0), 1000
    births = np.arange(count)
    deaths, sizes = births + rng.integers(20, size=count), rng.integers(1, 12, count) * 333
    in_place = [np.flatnonzero(deaths[:birth] == birth).tolist() * (birth % 2) for birth in range(count)]
    offsets, total = native.assign_offsets(
        list(zip(births.tolist(), deaths.tolist(), in_place, strict=True)), sizes.tolist()
    )
    starts = np.array(offsets)
    ends = starts + sizes
    assert not (starts % 64).any() and ends.max() <= total
    meet = (
        (births[:, None] < births) & (deaths[:, None] >= births) & (starts[:, None] < ends) & (ends[:, None] > starts)
    )
    assert meet.any()
    for old, new in np.argwhere(meet):
        assert old in in_place[new] and (starts[old], ends[old]) == (starts[new], ends[new])
    assert total < 2 * max(sizes[(births <= step) & (deaths >= step)].sum() for step in births)


@pytest.mark.parametrize("is_copy", [False, True])
def test_only_a_run_that_gives_a_variables_gradient_is_a_training_step(case, packs, is_copy):
    dx, dw = case.graph.gradients((case.conv(case.x) ** 2).sum(), [case.x, case.w])
    graph = case.graph.copy() if is_copy else case.graph
    graph.run({"x": case.image}, dw.name)
    assert not packs
    graph.run({"x": case.image}, dx.name)
    assert packs
