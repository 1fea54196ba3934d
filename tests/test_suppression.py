"""Non-maximum suppression, against a loop over Python's numbers."""

import numpy as np
import pytest

import stridewise as sw


def overlap(a, b):
    def area(*boxes):
        sides = [min(max(x[n], x[n + 2]) for x in boxes) - max(min(x[n], x[n + 2]) for x in boxes) for n in (0, 1)]
        return max(sides[0], 0) * max(sides[1], 0)

    return area(a, b) and area(a, b) / (area(a) + area(b) - area(a, b))


def reference(boxes, scores, iou_threshold, score_threshold=None, max_boxes=None):
    boxes, kept = boxes.tolist(), []
    passed = [n for n, s in enumerate(scores) if (s == s if score_threshold is None else s > score_threshold)]
    for n in sorted(passed, key=lambda n: -scores[n]):
        if all(overlap(boxes[n], boxes[earlier]) <= iou_threshold for earlier in kept):
            kept.append(n)
    return kept[:max_boxes]


def drawn(seed, count, dtype=np.float32):
    """Whole corners in any order, which give ties, empty boxes, and overlaps of exactly a threshold."""
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 24, (2, count, 2))
    boxes = np.concatenate([corners, corners + rng.integers(-8, 9, corners.shape)], axis=-1)
    return boxes.astype(dtype), (rng.integers(-8, 8, (2, 3, count)) / 8).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("count", [0, 1, 17, 70])
@pytest.mark.parametrize(
    ("threshold", "options"),
    [(0.25, {}), (0, {"score_threshold": 0}), (1, {"max_boxes": 5}), (0.5, {"max_boxes": 0})],
)
def test_the_kept_boxes(count, dtype, threshold, options):
    boxes, scores = drawn(count, count, dtype)
    scores[0, 0, :3] = [np.nan, np.inf, -np.inf][:count]
    rows = [[*at, n] for at in np.ndindex(2, 3) for n in reference(boxes[at[0]], scores[at], threshold, **options)]
    assert sw.non_max_suppression(boxes, scores, threshold, **options).tolist() == rows
    single = sw.jit(sw.non_max_suppression)(boxes[0], scores[0, 0], threshold, **options)
    assert single.tolist() == reference(boxes[0], scores[0, 0], threshold, **options) and single.dtype == np.int64


def test_a_detectors_tail_in_a_graph_and_in_onnx(tmp_path):
    graph = sw.Graph()
    boxes, scores = graph.placeholder("boxes", ("n", 4)), graph.placeholder("scores", ("n",))
    floor = graph.placeholder("floor", ())
    graph.outputs = [boxes[sw.non_max_suppression(boxes, scores, 0.25, score_threshold=floor, max_boxes=30)]]
    (given, _), ((ranks, *_), _) = drawn(0, 70)
    onnxruntime = pytest.importorskip("onnxruntime")
    sw.onnx.save(graph, tmp_path / "tail.onnx")
    for threshold in (-2, 0.5, 2):
        feeds = {"boxes": given, "scores": ranks, "floor": np.array(threshold, np.float32)}
        want = given[reference(given, ranks, 0.25, threshold, 30)]
        np.testing.assert_array_equal(graph.outputs[0].eval(feeds), want)
        np.testing.assert_array_equal(onnxruntime.InferenceSession(tmp_path / "tail.onnx").run(None, feeds)[0], want)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        (((3, 4), (2,)), {}, r"must be \(N, 4\) and \(N,\)"),
        (((1, 3, 5), (1, 1, 3)), {}, r"must be \(images, boxes, 4\)"),
        (((3, 4), (3,)), {"iou_threshold": 50}, "must be from 0 to 1"),
        (((3, 4), (3,)), {"iou_threshold": [0.5, 0.5]}, "must be one number"),
        (((3, 4), (3,)), {"max_boxes": -1}, "must not be negative"),
    ],
)
def test_bad_arguments(shapes, options, message):
    with pytest.raises(ValueError, match=message):
        sw.non_max_suppression(*map(np.ones, shapes), **{"iou_threshold": 0.5, **options})
