"""Train a convolutional and recurrent network to read lines of handwritten digits, and run its export in ONNX Runtime.

Each line counts up or down, and some of its digits are blotted out. The convolutions read those that are there, and an
LSTM in both directions infers the others. Usage: python read_digit_lines.py [OUTPUT.onnx]
"""

import sys

import numpy as np
import onnxruntime
from sklearn.datasets import load_digits

import stridewise as sw

BLOTTED_SHARE = 0.2


def lines_of(images, digits, count, places, rng):
    """Lines of 5 to `places` digits, padded to one width. `weights` is 1 where a line has a digit."""
    labels = (rng.integers(10, size=(count, 1)) + rng.choice([-1, 1], (count, 1)) * np.arange(places)) % 10
    lengths = rng.integers(5, places + 1, count)
    weights = np.arange(places) < lengths[:, None]
    cells = np.empty((count, places, 8, 8), np.float32)
    for digit in range(10):
        cells[labels == digit] = rng.choice(images[digits == digit], np.sum(labels == digit))
    cells[rng.random(labels.shape) < BLOTTED_SHARE] = 1
    cells[~weights] = 0
    image = cells.transpose(0, 2, 1, 3).reshape(count, 1, 8, 8 * places)
    return {"image": image, "lengths": lengths, "labels": labels, "weights": weights.astype(np.float32)}


def build(graph):
    """The scores of each place in each line, and the loss."""
    x = graph.placeholder("image", ("lines", 1, 8, "width"))
    lengths = graph.placeholder("lengths", ("lines",), "int64")
    for channels in (16, 32):
        x = sw.max_pool(sw.relu(sw.layers.batch_norm(sw.layers.conv(x, channels, 3, padding="same"))), 2)
    columns = sw.relu(sw.layers.conv(x, 48, 2, stride=2))[:, :, 0]  # (lines, features, places)
    context, _, _ = sw.layers.lstm(columns.mT, 48, direction="both", lengths=lengths)
    scores = sw.layers.dense(context, 10).named("scores")
    labels = graph.placeholder("labels", ("lines", "places"), "int64")
    weights = graph.placeholder("weights", ("lines", "places"))
    return scores, sw.softmax_cross_entropy(scores, labels, weights, channels_last=True)


def main():
    path = sys.argv[1] if sys.argv[1:] else "digit_lines.onnx"
    digits, rng = load_digits(), np.random.default_rng(0)
    images, seen = digits.images / 16, rng.random(len(digits.target)) < 0.75
    training = lines_of(images[seen], digits.target[seen], 2000, 8, rng)
    unseen = lines_of(images[~seen], digits.target[~seen], 300, 12, rng)

    graph = sw.Graph()
    scores, loss = build(graph)
    graph.fit(loss, training, optimizer=sw.optim.Adam(1e-2), epochs=5)
    sw.onnx.save(graph, path, scores)

    feeds = {name: unseen[name] for name in ("image", "lengths")}
    (exported,) = onnxruntime.InferenceSession(path).run(["scores"], feeds)
    for runtime, result in (("stridewise", scores.eval(feeds)), ("ONNX Runtime", exported)):
        accuracy = np.average(result.argmax(axis=2) == unseen["labels"], weights=unseen["weights"])
        print(f"{runtime} reads {accuracy:.1%} of the digits in longer lines of unseen handwriting")


if __name__ == "__main__":
    main()
