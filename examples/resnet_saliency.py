"""Classify scikit-image's cat with a pretrained ResNet-18, and draw which pixels decide the answer.

    python examples/resnet_saliency.py

The weights are Ross Wightman's timm/resnet18.a1_in1k (Apache 2.0), from huggingface.co. They are published as
safetensors, so the first run writes them into resnet18.onnx. The photograph is by Stefan van der Walt (CC0).
Needs onnx, huggingface_hub, safetensors, scikit-image and matplotlib.
"""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from matplotlib.figure import Figure
from safetensors.numpy import load_file
from skimage import data, filters, transform

import stridewise as sw
import stridewise.onnx

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def resnet18(weights):
    graph = sw.Graph()

    def variable(name):
        return graph.variable(name, weights[name])

    def conv_norm(x, conv, norm, stride=1):
        w = variable(f"{conv}.weight")
        statistics = (graph.constant(key, weights[key]) for key in (f"{norm}.running_mean", f"{norm}.running_var"))
        y = sw.conv(x, w, stride=stride, padding=w.shape[-1] // 2)
        return sw.batch_norm(y, variable(f"{norm}.weight"), variable(f"{norm}.bias"), *statistics)

    x = graph.placeholder("image", ("batch", 3, "height", "width"))
    x = sw.max_pool(sw.relu(conv_norm(x, "conv1", "bn1", stride=2)), 3, stride=2, padding=1)
    for block in (f"layer{layer}.{number}" for layer in (1, 2, 3, 4) for number in (0, 1)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = sw.relu(conv_norm(x, f"{block}.conv1", f"{block}.bn1", stride=2 if shrinks else 1))
        y = conv_norm(y, f"{block}.conv2", f"{block}.bn2")
        x = sw.relu(y + (conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride=2) if shrinks else x))
    features = x.mean(axis=(2, 3)).named("features")
    graph.outputs = (features @ variable("fc.weight").T + variable("fc.bias")).named("logits")
    return graph


def central_square(photo, size=224):
    side = min(photo.shape[:2])
    top, left = ((length - side) // 2 for length in photo.shape[:2])
    return transform.resize(photo[top : top + side, left : left + side], (size, size))


def draw(photo, saliency, title, path):
    figure = Figure(figsize=(8, 4.3), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.imshow(photo)
    right.imshow(saliency, cmap="inferno")
    for axes, text in ((left, title), (right, "Size of that logit's gradient")):
        axes.set_title(text)
        axes.set_axis_off()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, default="resnet18.onnx", help="written if it does not exist")
    parser.add_argument("--picture", type=Path, default="saliency.png")
    options = parser.parse_args()
    if not options.model.exists():
        weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
        stridewise.onnx.save(resnet18(weights), options.model)

    graph = stridewise.onnx.load(options.model)
    (image,), (logits,) = graph.placeholders.values(), graph.outputs
    photo = central_square(data.chelsea())
    feeds = {image: ((photo - MEAN) / DEVIATION).transpose(2, 0, 1)[None]}
    probabilities = sw.softmax(logits.eval(feeds))[0]
    best = int(probabilities.argmax())
    title = f"ImageNet class {best}, probability {probabilities[best]:.2f}"
    print(title)

    (gradient,) = graph.gradients(logits[0, best], [image])
    saliency = filters.gaussian(np.abs(gradient.eval(feeds)[0]).max(axis=0), sigma=2)
    draw(photo, saliency, title, options.picture)
    print(f"wrote {options.picture}")


if __name__ == "__main__":
    main()
