"""Teach PaddleOCR's published recogniser to read a worn seven-segment display, and use the result in RapidOCR.

The model comes with `pip install rapidocr-onnxruntime`. Usage: python finetune_ocr.py [OUTPUT.onnx]
"""

import difflib
import sys
from importlib.resources import files

import numpy as np
from PIL import Image, ImageDraw
from rapidocr_onnxruntime import RapidOCR

import stridewise as sw

MODEL = files("rapidocr_onnxruntime") / "models" / "ch_PP-OCRv4_rec_infer.onnx"
LOGITS = "p2o.Add.277"  # What the model's softmax reads, as `graph.summary()` shows.
HEIGHT, WIDTH, MOST_DIGITS = 48, 160, 5

# The ends of each segment, in a digit that is one wide and two high, and the segments of each digit.
SEGMENTS = {"a": (0, 0, 1, 0), "b": (1, 0, 1, 1), "c": (1, 1, 1, 2), "d": (0, 2, 1, 2)}
SEGMENTS |= {"e": (0, 1, 0, 2), "f": (0, 0, 0, 1), "g": (0, 1, 1, 1)}
LIT = ("abcdef", "bc", "abdeg", "abcdg", "bcfg", "acdfg", "acdefg", "abc", "abcdefg", "abcdfg")


def display(digits, rng):
    """A picture in which the segments that are off still show."""
    paper, ink = rng.integers(170, 230), rng.integers(20, 70)
    ghost, slant, left = int(paper - rng.uniform(0.3, 0.45) * (paper - ink)), rng.uniform(0, 4), rng.uniform(4, 12)
    picture = Image.new("L", (WIDTH, HEIGHT), int(paper))
    for place, digit in enumerate(digits):
        for name, ends in SEGMENTS.items():
            start, end = np.reshape(ends, (2, 2))
            points = [0.85 * a + 0.15 * b for a, b in ((start, end), (end, start))]
            line = [(left + 28 * place + 17 * x + slant * (2 - y), 7 + 17 * y) for x, y in points]
            ImageDraw.Draw(picture).line(line, int(ink) if name in LIT[int(digit)] else ghost, 4)
    grey = np.clip(np.asarray(picture) + rng.normal(0, 6, (HEIGHT, WIDTH)), 0, 255).astype(np.uint8)
    return np.stack([grey] * 3, axis=2)


def readings(count, rng):
    texts = ["".join(map(str, rng.integers(10, size=rng.integers(3, MOST_DIGITS + 1)))) for _ in range(count)]
    return texts, np.stack([display(text, rng) for text in texts])


def report(title, model, texts, pictures):
    reader = RapidOCR(rec_model_path=str(model))
    read = [reader(picture, use_det=False, use_cls=False)[0][0][0] for picture in pictures]
    likeness = np.mean([difflib.SequenceMatcher(None, *pair).ratio() for pair in zip(read, texts, strict=True)])
    wrong = np.mean(np.array(read) != texts)
    print(f"{title}: RapidOCR misreads {wrong:.0%} of the displays and {1 - likeness:.0%} of the digits")


def main():
    path, rng = sys.argv[1] if sys.argv[1:] else "displays.onnx", np.random.default_rng(0)
    unseen, (texts, pictures) = readings(100, rng), readings(480, rng)
    report("before", MODEL, *unseen)

    graph = sw.onnx.load(str(MODEL), freeze_tables=True)
    alphabet, logits = graph.metadata["character"].splitlines(), graph[LOGITS]
    labels = graph.placeholder("labels", (None, MOST_DIGITS), "int64")
    lengths = graph.placeholder("lengths", (None,), "int64")
    loss = sw.ctc_loss(logits, labels, np.full_like(lengths, logits.shape[1]), lengths)
    data = {
        "x": np.float32(pictures.transpose(0, 3, 1, 2) / 127.5 - 1),
        # Class 0 is the blank.
        "labels": np.array([[1 + alphabet.index(digit) for digit in text.ljust(MOST_DIGITS, "0")] for text in texts]),
        "lengths": np.array([len(text) for text in texts]),
    }
    graph.fit(loss, data, optimizer=sw.optim.Adam(1e-4), epochs=1, batch_size=8)
    sw.onnx.save(graph, path)
    report("after", path, *unseen)


if __name__ == "__main__":
    main()
