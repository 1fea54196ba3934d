"""Train a small convolutional network on scikit-learn's 8x8 digits, and test it on images that it has not seen."""

import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import stridewise as sw

EPOCHS, BATCH_SIZE = 15, 32


def initial_parameters(rng):
    def weights(*shape, fan_in):
        return rng.normal(0, np.sqrt(2 / fan_in), shape).astype(np.float32)

    def block(inputs, outputs):
        w = weights(outputs, inputs, 3, 3, fan_in=9 * inputs)
        return {"w": w, "scale": np.ones(outputs, np.float32), "bias": np.zeros(outputs, np.float32)}

    return {"blocks": [block(1, 32), block(32, 64)], "w": weights(256, 10, fan_in=256), "b": np.zeros(10, np.float32)}


def network(params, x, statistics=((), ())):
    """The logits, and each block's (mean, variance): those given, or else the batch's."""
    used = []
    for block, given in zip(params["blocks"], statistics, strict=True):
        x = sw.conv(x, block["w"], padding="same")
        x, *moments = sw.batch_norm(x, block["scale"], block["bias"], *given, return_statistics=True)
        x = sw.max_pool(sw.relu(x), 2)
        used.append(moments)
    return x.reshape(len(x), -1) @ params["w"] + params["b"], used


def loss(params, x, labels):
    logits, _ = network(params, x)
    return sw.softmax_cross_entropy(logits, labels)


def main():
    sw.show_config()
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    x, test_x, labels, test_labels = train_test_split(images, digits.target, stratify=digits.target, random_state=0)

    rng = np.random.default_rng(0)
    params, optimizer, loss_and_gradients = initial_parameters(rng), sw.optim.Adam(2e-3), sw.value_and_grad(loss)
    start = time.perf_counter()
    for epoch in range(1, EPOCHS + 1):
        losses = []
        for batch in np.array_split(rng.permutation(len(x)), len(x) // BATCH_SIZE):
            value, gradients = loss_and_gradients(params, x[batch], labels[batch])
            params = optimizer.step(params, gradients)
            losses.append(value)
        print(f"epoch {epoch:2}/{EPOCHS}  loss {np.mean(losses):.4f}  {time.perf_counter() - start:4.1f} s", flush=True)

    # The test images are normalised by the training set's statistics, so each is judged on its own.
    _, statistics = network(params, x)
    logits, _ = network(params, test_x, statistics)
    print(f"accuracy on {len(test_x)} unseen images: {np.mean(logits.argmax(axis=1) == test_labels):.1%}")


if __name__ == "__main__":
    main()
