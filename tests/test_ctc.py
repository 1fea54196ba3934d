"""`sw.ctc_loss`, against a sum over every alignment and against PyTorch."""

import itertools

import numpy as np
import pytest
from scipy.special import softmax

import stridewise as sw
from stridewise.testing import check_gradients

LOGITS = np.random.default_rng(0).standard_normal((6, 5, 3))
LABELS = np.array([[1, 2, 1], [1, 1, 2], [2, -1, -1], [9, 9, 9], [1, 2, 0], [0, 0, 0]])
FRAMES, COUNTS = np.array([5, 4, 3, 2, 2, 0]), np.array([3, 3, 1, 0, 2, 0])


def by_every_alignment(logits, labels, blank=0):
    chances, total = softmax(logits, axis=1) if len(logits) else logits, 0
    for path in itertools.product(range(logits.shape[1]), repeat=len(logits)):
        if [label for label, _ in itertools.groupby(path) if label != blank] == list(labels):
            total += np.prod([row[label] for row, label in zip(chances, path, strict=True)])
    return -np.log(total)


EXPECTED = [by_every_alignment(x[:t], y[:s]) for x, y, t, s in zip(LOGITS, LABELS, FRAMES, COUNTS, strict=True)]


def mean_loss(logits):
    return sw.ctc_loss(logits, LABELS, FRAMES, COUNTS)


def test_it_sums_every_alignment_and_reads_no_padding():
    padded = np.where(np.arange(5)[:, None] < FRAMES[:, None, None], LOGITS, np.nan)
    np.testing.assert_allclose(sw.ctc_loss(padded, LABELS, FRAMES, COUNTS, reduction="none"), EXPECTED)
    np.testing.assert_allclose(sw.jit(sw.grad(mean_loss))(padded), sw.grad(mean_loss)(LOGITS), atol=1e-14)
    check_gradients(mean_loss, LOGITS)


def test_the_blank_may_be_the_last_class():
    assert sw.ctc_loss(LOGITS[:1], [[0, 0]], [5], [2], blank=-1) == pytest.approx(
        by_every_alignment(LOGITS[0], [0, 0], 2)
    )


def test_a_graph_takes_any_sizes_and_is_saved(tmp_path):
    graph = sw.Graph()
    x, labels = graph.placeholder("x", ("n", None, 3), "float64"), graph.placeholder("labels", ("n", None), "int32")
    lengths = [graph.placeholder(name, ("n",), "uint8") for name in ("frames", "counts")]
    loss = sw.ctc_loss(x, labels, *lengths).named("loss")
    graph.outputs = [loss, graph.gradients(loss, x)[0].named("slope")]
    graph.save(tmp_path / "model")
    results = sw.load(tmp_path / "model").run({"x": LOGITS, "labels": LABELS, "frames": FRAMES, "counts": COUNTS})
    np.testing.assert_allclose(results["loss"], np.mean(EXPECTED))
    np.testing.assert_allclose(results["slope"], sw.grad(mean_loss)(LOGITS), atol=1e-14)


def test_too_few_frames_give_infinity_which_a_weight_leaves_out():
    arrays = [[1, 1], [1, 2]], [2, 2], [2, 2]
    assert sw.ctc_loss(LOGITS[:2], *arrays, reduction="none")[0] == np.inf
    value, slope = sw.value_and_grad(lambda x: sw.ctc_loss(x, *arrays, weights=[0, 1]))(LOGITS[:2])
    assert value == pytest.approx(by_every_alignment(LOGITS[1, :2], [1, 2]))
    assert (slope[0] == 0).all() and np.isfinite(slope).all()


def test_long_float32_sequences_agree_with_pytorch():
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(1)
    logits, arrays = (
        3 * rng.standard_normal((2, 600, 20), np.float32),
        (rng.integers(1, 20, (2, 90)), [600, 411], [90, 7]),
    )
    value, slope = sw.value_and_grad(lambda x: sw.ctc_loss(x, *arrays, reduction="sum"))(logits)
    leaf = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    expected = torch.nn.functional.ctc_loss(leaf.log_softmax(2).transpose(0, 1), *map(torch.tensor, arrays), 0, "sum")
    expected.backward()
    assert value.dtype == slope.dtype == np.float32 and value == pytest.approx(expected.item(), rel=1e-6)
    np.testing.assert_allclose(slope, leaf.grad, atol=1e-5)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (([[1, 3]], [5], [2]), "labels holds 3"),
        (([[1, 0]], [5], [2]), "labels holds the blank"),
        (([[1, 2]], [6], [2]), "logit_lengths holds 6"),
        (([[1, 2]], [5], [-1]), "label_lengths holds -1"),
        (([1, 2], [5], [2]), r"\(N, T, C\)"),
        (([[1.0, 2]], [5], [2]), "must hold integers"),
    ],
)
def test_bad_labels_and_lengths_are_refused(arrays, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sw.ctc_loss(LOGITS[:1], *arrays)
