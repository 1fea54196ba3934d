"""Each pass, and all of them together, against the program as it was written."""

import numpy as np
import pytest
from optimisation.networks import Network, assert_optimising_changes_nothing, assert_same

import stridewise as sw
from stridewise.backends.cpu.passes import copies, epilogues, fusion, layout
from stridewise.builder.lowering import lower, stored_in
from stridewise.cli.profile import profile
from stridewise.compiler.passes import folding, hoisting, norms, simplification
from stridewise.compiler.program import Computation, Program, specialise
from stridewise.core.op import as_tuple
from stridewise.core.values import spec_of
from stridewise.ir.function import evaluate, verify

PASSES = [
    simplification.simplify,
    simplification.drop_broadcasts,
    simplification.share_forward_steps,
    folding.expand_batch_norm,
    folding.fold_padding,
    folding.fold_scales,
    layout.choose_layouts,
    norms.find_layer_norms,
    copies.merge_picks,
    copies.merge_views,
    epilogues.postpone_reshapes,
    epilogues.absorb_biases,
    fusion.fuse_elementwise,
]


def interpret(program, array):
    """The outputs, one op at a time, checking that each slot is written once and has its spec."""
    program = specialise(program, [array.shape])
    given = {program.feeds[0]: array} | program.constants | {s: cell.array for s, cell in program.variables.items()}

    def checked(step, operands):
        results = as_tuple(step.op(*operands))
        assert [spec_of(result) for result in results] == [program.specs[slot] for slot in step.outputs]
        return results

    verify(function := program.function(given))
    return evaluate(function, list(given.values()), checked)


def test_each_pass_keeps_results_and_gradients():
    rewrote = set()
    for seed in range(16):
        net = Network(seed, fixed=seed % 3 == 0)
        x, array = net.images[0], net.feeds()["x"]
        for outputs in (net.outputs, net.gradients()):
            function, leaves, _ = lower(outputs, [x], training=False)
            program = hoisting.mark_invariant(Program.of(Computation(function, stored_in(leaves))), trains=False)
            steps, expected = program.steps.copy(), interpret(program, array)
            for rewrite in PASSES:
                rewritten = rewrite(program)
                assert program.steps == steps
                if rewritten.steps != steps:
                    rewrote.add(rewrite)
                    assert_same(interpret(rewritten, array), expected)
    assert rewrote == set(PASSES)


@pytest.mark.parametrize("seed", range(100, 140))
def test_optimised_runs_agree_at_every_size_and_after_assignment(seed):
    fixed = seed % 3 == 0
    net = Network(seed, fixed=fixed)
    gradients = net.gradients()
    for growth in (0,) if fixed else (0, 1):
        assert_optimising_changes_nothing(net.graph, net.feeds(growth), net.outputs)
        assert_optimising_changes_nothing(net.graph, net.feeds(growth), gradients)
    for variable in net.graph.variables.values():
        if net.rng.random() < 0.3:
            variable.value = variable.value * 1.1
    assert_optimising_changes_nothing(net.graph, net.feeds(), net.outputs)


@pytest.mark.parametrize("seed", range(200, 220))
def test_float32_agrees_and_threads_change_no_bit(seed):
    net = Network(seed, "float32")
    feeds = net.feeds()
    assert_optimising_changes_nothing(net.graph, feeds, net.outputs, 1e-4)
    with sw.config(threads=1):
        alone = net.graph.run(feeds, net.outputs)
    with sw.config(threads=3):
        for name, value in net.graph.run(feeds, net.outputs).items():
            np.testing.assert_array_equal(value, alone[name])


@pytest.mark.parametrize("seed", range(300, 310))
def test_an_empty_batch(seed):
    net = Network(seed)
    feeds = {"x": net.feeds()["x"][:0]}
    assert_optimising_changes_nothing(net.graph, feeds, net.outputs + net.gradients())


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("op", [sw.conv, sw.conv_transpose])
def test_batch_norm_folds_into_a_grouped_convolution_and_follows_assignments(op, biased, channels_last):
    rng, g = np.random.default_rng(0), sw.Graph()
    shape = (2, 7, 5, 6) if channels_last else (2, 6, 7, 5)
    w, *vectors = (g.variable(f"v{i}", rng.uniform(1, 2, size)) for i, size in enumerate([(6, 3, 3, 3), *[6] * 5]))
    x, options = g.placeholder("x", shape, "float64"), {"channels_last": channels_last}
    y = sw.batch_norm(op(x, w, vectors[4] if biased else None, padding=1, groups=2, **options), *vectors[:4], **options)
    feed = rng.standard_normal(shape)
    for vector in vectors:
        vector.value = rng.uniform(1, 2, 6)
        assert_optimising_changes_nothing(g, {"x": feed}, [y], 1e-12)
    assert [step.label for step in profile([y], {x: feed}, runs=1).steps] == [op.__name__]


def test_a_feed_is_not_folded_into_a_convolution_of_constants():
    rng, g = np.random.default_rng(0), sw.Graph()
    invariant = sw.conv(g.constant("c", rng.standard_normal((1, 90, 2, 2))), rng.standard_normal((3, 90, 2, 2)))
    y = g.placeholder("x", (2, 3, 4, 4), "float64") * invariant
    assert_optimising_changes_nothing(g, {"x": rng.standard_normal((2, 3, 4, 4))}, [y], 1e-12)


@pytest.mark.parametrize(
    "function",
    [
        lambda y: np.cumsum(y, 3).sum(),
        lambda y: y.argmax(1).sum(),
        lambda y: sw.softmax_cross_entropy(y, np.arange(30).reshape(1, 5, 6) % 8),
        lambda y: sw.sigmoid_cross_entropy(y, sw.sigmoid(y)),
    ],
)
def test_an_op_that_declares_its_axes_runs_in_the_layout_that_it_is_given(function):
    rng, graph = np.random.default_rng(0), sw.Graph()
    x, array = graph.placeholder("x", (1, 3, 5, 6), np.float64), rng.standard_normal((1, 3, 5, 6))
    written, leaves, _ = lower([function(sw.conv(x, rng.standard_normal((8, 3, 1, 1))))], [x], training=False)
    program = hoisting.mark_invariant(Program.of(Computation(written, stored_in(leaves))), trains=False)
    laid_out = layout.choose_layouts(program)
    assert laid_out.specs[laid_out.steps[0].outputs[0]].shape == (1, 5, 6, 8)
    assert "transpose" not in [step.op.name for step in laid_out.steps]
    assert_same(interpret(laid_out, array), interpret(program, array))
