"""Train a convolutional network on Fashion-MNIST, plot its curves, predict from the saved file, and quantise it.

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research, under the MIT licence.
On Debian and Ubuntu, `apt install dataset-fashion-mnist` puts it in the default folder. The plot needs Matplotlib.
"""

import argparse
import gzip
import importlib.util
import math
import sys
import time
import zlib
from pathlib import Path

import numpy as np

import stridewise as sw

CLASSES = ("T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot")
BATCH_SIZE = 64


def read_idx(folder: Path, name: str, axes: int) -> np.ndarray:
    """An IDX file of bytes, gzipped or not."""
    stem = f"{name}-idx{axes}-ubyte"
    path = next((path for path in (folder / stem, folder / f"{stem}.gz") if path.is_file()), None)
    if path is None:
        sys.exit(f"{folder} has neither {stem} nor {stem}.gz; pass the folder that holds Fashion-MNIST's four files")
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if content[:4] != bytes([0, 0, 8, axes]):
            raise ValueError(f"it does not start as an IDX file of bytes with {axes} axes does")
        return np.frombuffer(content, np.uint8, offset=4 + 4 * axes).reshape(np.frombuffer(content, ">u4", axes, 4))
    except (OSError, EOFError, ValueError, zlib.error) as error:
        sys.exit(f"cannot read {path}: {error}")


def read_examples(folder: Path, part: str) -> dict[str, np.ndarray]:
    return {"images": read_idx(folder, f"{part}-images", 3), "labels": read_idx(folder, f"{part}-labels", 1)}


def build_model() -> sw.Graph:
    """The scaling of the pixels is part of the graph, so the saved model takes images as they are."""
    graph = sw.Graph()
    images = graph.placeholder("images", ("batch", 28, 28), "float32")
    labels = graph.placeholder("labels", ("batch",), "int64")
    h = images[..., None] / 255
    for channels in (32, 64):
        h = sw.layers.conv(h, channels, 3, padding="same", bias=False, channels_last=True)
        h = sw.relu(sw.layers.batch_norm(h, channels_last=True))
        h = sw.max_pool(h, 2, channels_last=True)
    h = sw.relu(sw.layers.dense(h.reshape(h.shape[0], -1), 128, init="uniform"))
    logits = sw.layers.dense(sw.layers.dropout(h, 0.25), len(CLASSES), init="uniform", name="logits")
    predicted = logits.argmax(axis=1).named("predicted")
    sw.softmax_cross_entropy(logits, labels).named("loss")
    (predicted == labels).named("accuracy")
    graph.outputs = [predicted]
    return graph


def train(graph: sw.Graph, examples: dict[str, np.ndarray], epochs: int) -> sw.callbacks.History:
    """A twelfth of the training images is held out for the curves. The test images play no part."""
    count = len(examples["labels"]) * 11 // 12
    steps = epochs * math.ceil(count / BATCH_SIZE)
    rise = steps // 20
    return graph.fit(
        "loss",
        {name: array[:count] for name, array in examples.items()},
        validation={name: array[count:] for name, array in examples.items()},
        optimizer=sw.optim.AdamW(sw.optim.warmup(sw.optim.cosine_decay(2e-3, steps - rise), rise)),
        epochs=epochs,
        batch_size=BATCH_SIZE,
        metrics=["accuracy"],
    )


def predict(model: sw.Graph, images: np.ndarray) -> np.ndarray:
    return model.predict({"images": images}, batch_size=250, progress=False)["predicted"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "folder", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist", help="default: %(default)s"
    )
    parser.add_argument("--epochs", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--out", type=Path, default="fashion", help="folder for the model and the plot: %(default)s")
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")

    start = time.perf_counter()
    examples, test = read_examples(options.folder, "train"), read_examples(options.folder, "t10k")
    options.out.mkdir(parents=True, exist_ok=True)
    graph = build_model()
    history = train(graph, examples, options.epochs)
    graph.save(model := options.out / "model.safetensors")
    print(f"model: {model}")
    if importlib.util.find_spec("matplotlib"):
        history.plot(curves := options.out / "curves.png")
        print(f"curves: {curves}")
    else:
        print("curves: not drawn; pip install matplotlib")

    predicted = predict(sw.load(model), test["images"])
    for guess, label in zip(predicted[:5], test["labels"], strict=False):
        print(f"predicted {CLASSES[guess]}, labelled {CLASSES[label]}")
    print(f"test accuracy: {np.mean(predicted == test['labels']):.2%} of {len(predicted):,} images")
    small = sw.quantize(graph, {"images": examples["images"][:500]}, progress=False)
    print(f"in 8 bits: {np.mean(predict(small, test['images']) == test['labels']):.2%}")
    print(f"time: {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
