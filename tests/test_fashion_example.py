"""examples/train_fashion.py from end to end, on a small made-up set in the same files."""

import gzip
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

EXAMPLE = Path(__file__).parents[1] / "examples" / "train_fashion.py"


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype(np.uint8).tobytes()


def run(folder):
    command = [sys.executable, EXAMPLE, folder, "--epochs", "6", "--out", folder / "out"]
    return subprocess.run(command, capture_output=True, text=True)


def test_it_learns_and_predicts_from_its_file(tmp_path):
    rng = np.random.default_rng(0)
    patterns = rng.integers(2, size=(10, 7, 7)).repeat(4, axis=1).repeat(4, axis=2) * 200
    for part, count in (("train", 420), ("t10k", 50)):
        labels = rng.integers(10, size=count)
        images = patterns[labels] + rng.integers(50, size=(count, 28, 28))
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images)))
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(idx(labels))
    ended = run(tmp_path)
    assert ended.returncode == 0, ended.stderr
    assert float(re.search(r"test accuracy: ([\d.]+)%", ended.stdout)[1]) > 90
    assert float(re.search(r"in 8 bits: ([\d.]+)%", ended.stdout)[1]) > 90


def test_missing_and_cut_files_are_named(tmp_path):
    assert "has neither train-images-idx3-ubyte nor" in run(tmp_path).stderr
    (tmp_path / "train-images-idx3-ubyte").write_bytes(idx(np.ones((2, 28, 28)))[:-1])
    assert run(tmp_path).stderr.startswith(f"cannot read {tmp_path / 'train-images-idx3-ubyte'}")
