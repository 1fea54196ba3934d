"""Each pass, and all of them together, against the program as it was written."""

import numpy as np
import pytest
from optimisation.networks import Network, assert_optimising_changes_nothing, assert_same

import stridewise as sw
from stridewise.core.op import as_tuple
from stridewise.core.values import spec_of
from stridewise.graph.lowering import specialise, transcribe
from stridewise.graph.passes import copies, folding, fusion, hoisting, layout, norms, reshapes, simplification

PASSES = [
    simplification.simplify,
    simplification.drop_broadcasts,
    simplification.share_pools,
    folding.expand_batch_norm,
    folding.fold_padding,
    folding.fold_scales,
    folding.merge_scales,
    layout.choose_layouts,
    norms.find_layer_norms,
    copies.merge_picks,
    copies.merge_views,
    reshapes.postpone_reshapes,
    fusion.fuse_elementwise,
]


def interpret(program, x, array):
    """The outputs, one op at a time, checking that each slot is written once and has its spec."""
    program = specialise(program, {x: array.shape})
    values = {program.feeds[0]: array} | program.constants | {s: cell.array for s, cell in program.variables.items()}
    for op, inputs, outputs in program.steps:
        assert values.keys().isdisjoint(outputs)
        results = as_tuple(op(*[values[slot] for slot in inputs]))
        assert [spec_of(result) for result in results] == [program.specs[slot] for slot in outputs]
        values.update(zip(outputs, results, strict=True))
    return [values[slot] for slot in program.outputs]


def test_each_pass_keeps_results_and_gradients():
    rewrote = set()
    for seed in range(16):
        net = Network(seed, fixed=seed % 3 == 0)
        x, array = net.images[0], net.feeds()["x"]
        for outputs in (net.outputs, net.gradients()):
            program = transcribe(outputs, [x], training=False)[0]
            program.steady = hoisting.mark_steady(program, training=False).steady | program.variables.keys()
            steps, expected = program.steps.copy(), interpret(program, x, array)
            for rewrite in PASSES:
                rewritten = rewrite(program)
                assert program.steps == steps
                if rewritten.steps != steps:
                    rewrote.add(rewrite)
                    assert_same(interpret(rewritten, x, array), expected)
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
