"""Give an ONNX image classifier a new head, fine-tune it on handwritten digits, and save it as ONNX.

    python examples/finetune_onnx.py resnet18.onnx digits.onnx

resnet_saliency.py writes such a classifier. The data is scikit-learn's copy of the UCI optical digits, by
E. Alpaydin and C. Kaynak. Needs onnx and scikit-learn; ONNX Runtime checks the saved file if it is installed.
"""

import argparse
import importlib.util

import numpy as np
from sklearn.datasets import load_digits

import stridewise as sw
import stridewise.onnx

CLASSES, BATCH = 10, 16


def load_for_batches(path):
    """The model with any batch size, unless it has its own built in."""
    graph = stridewise.onnx.load(path)
    if len(graph.placeholders) != 1 or (image := next(iter(graph.placeholders.values()))).ndim != 4:
        raise SystemExit(
            f"{path} must take one input, a batch of images, but takes {list(graph.placeholders.values())}"
        )
    if not isinstance(image.shape[0], int):
        return graph
    try:
        freed = stridewise.onnx.load(path, shapes={image.name: ("batch", *image.shape[1:])})
    except ValueError:
        return graph
    return freed if freed.outputs[0].shape[0] == freed[image.name].shape[0] else graph


def features_of(output):
    """What the last dense layer or convolution before `output` reads, with one row per image."""
    node = output
    while node.call.op is not None and node.call.op.name not in ("matmul", "conv"):
        node = max(node.call.inputs, key=depth)
    if node.call.op is None:
        raise SystemExit("found no dense layer or convolution before the output; name its input with --features")
    return max(node.call.inputs, key=depth)


def depth(node):
    """Ranks a node's inputs so that the way back to the image comes before stored arrays."""
    calls, pending = set(), [node]
    while pending:
        if (source := pending.pop()).kind == "placeholder":
            return node.call.order
        if source.call not in calls:
            calls.add(source.call)
            pending += source.call.inputs
    return -1


def replace_head(graph, features):
    """New logits. The graph's output keeps its name, and still gives probabilities if it did."""
    old = graph.outputs[0]
    if features.ndim > 2:
        # A dense layer reads the last axis, and a convolution the second.
        read_by_conv = any(call.op.name == "conv" for call in graph.calls if any(features is n for n in call.inputs))
        features = features.mean(axis=tuple(range(2, features.ndim) if read_by_conv else range(1, features.ndim - 1)))
    weight = graph.variable("new_head.weight", np.zeros((features.shape[1], CLASSES)), features.dtype)
    logits = features @ weight + graph.variable("new_head.bias", np.zeros(CLASSES), features.dtype)
    name, last = old.name, old
    while last.call.op.name in ("reshape", "rounded", "unrounded"):
        last = last.call.inputs[0]
    old.named(f"{name}/replaced")
    scores = sw.softmax(logits) if last.call.op.label == "softmax" else logits
    graph.outputs = (scores if scores.dtype == old.dtype else scores.astype(old.dtype)).named(name)
    return logits


def digits_for(image, count, side):
    """`count` digits in the shape that the placeholder takes, with `side` for its unknown sizes."""
    digits = load_digits()
    chosen = np.random.default_rng(0).permutation(len(digits.target))[:count]
    shape = [size if isinstance(size, int) else side for size in image.shape[1:]]
    channels_last = shape[-1] <= 4 < shape[0]
    height, width = shape[:2] if channels_last else shape[1:]
    smooth = sw.upsample(digits.images[chosen, None].astype(np.float32) / 8 - 1, 4, mode="linear")
    pictures = sw.adaptive_avg_pool(smooth, (height, width))[:, 0]
    pictures = np.broadcast_to(pictures[..., None] if channels_last else pictures[:, None], (len(chosen), *shape))
    return pictures, digits.target[chosen]


def accuracy(predict, pictures, labels, batch):
    starts = range(0, len(labels) - batch + 1, batch)
    return np.mean([predict(pictures[i : i + batch]).argmax(axis=1) == labels[i : i + batch] for i in starts])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("output")
    parser.add_argument("--features", help="the value that the new head reads; by default, what the old one read")
    parser.add_argument("--images", type=int, default=800, help="a fifth of them are held out")
    parser.add_argument("--size", type=int, default=64, help="of the images, where the model leaves it open")
    parser.add_argument("--epochs", type=int, default=3, help="for the head alone, and again for the whole model")
    options = parser.parse_args()

    graph = load_for_batches(options.model)
    (image,), body = graph.placeholders.values(), list(graph.variables.values())
    logits = replace_head(graph, graph[options.features] if options.features else features_of(graph.outputs[0]))
    labels = graph.placeholder("new_head.labels", image.shape[:1], "int64")
    loss = sw.softmax_cross_entropy(logits, labels)

    pictures, classes = digits_for(image, options.images, options.size)
    split, batch = len(classes) * 4 // 5, image.shape[0] if isinstance(image.shape[0], int) else BATCH
    training, held_out = {image: pictures[:split], labels: classes[:split]}, (pictures[split:], classes[split:], batch)

    def report(stage):
        print(f"{stage}: {accuracy(lambda x: logits.eval({image: x}), *held_out):.1%} of held-out digits")

    report("new head")
    # The head learns alone first, so that its early, large gradients do not wreck the pretrained layers.
    for stage, change, rate in (("head trained", "freeze", 1e-2), ("fine-tuned", "unfreeze", 1e-4)):
        for weight in body:
            getattr(weight, change)()
        optimizer = sw.optim.Adam(rate)
        graph.fit(loss, training, optimizer=optimizer, epochs=options.epochs, batch_size=batch, drop_last=True)
        report(stage)

    stridewise.onnx.save(graph, options.output)
    print(f"wrote {options.output}")
    if importlib.util.find_spec("onnxruntime"):
        import onnxruntime

        session = onnxruntime.InferenceSession(options.output)
        share = accuracy(lambda x: session.run(None, {image.name: x.astype(image.dtype)})[0], *held_out)
        print(f"ONNX Runtime: {share:.1%} of held-out digits")


if __name__ == "__main__":
    main()
