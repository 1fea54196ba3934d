"""The scripts in examples/ give the results that the manual describes. Those about ONNX are run in exchange/."""

import gzip
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(script, *arguments):
    return subprocess.run([sys.executable, EXAMPLES / script, *arguments], capture_output=True, text=True)


def percentages(script, *arguments, needs=()):
    """Those that the script prints."""
    for module in needs:
        pytest.importorskip(module)
    ended = run(script, *arguments)
    assert ended.returncode == 0, ended.stderr
    return [float(number) for number in re.findall(r"([\d.]+)%", ended.stdout)]


def is_picture(path):
    return path.read_bytes().startswith(b"\x89PNG")


def test_every_script_is_named_in_a_test():
    tests = "".join(path.read_text(encoding="utf-8") for path in Path(__file__).parent.rglob("test_*.py"))
    assert [script.name for script in EXAMPLES.glob("*.py") if f'"{script.name}"' not in tests] == []


def test_digits_are_learnt():
    assert percentages("train_digits.py")[-1] >= 97


def test_an_image_is_reconstructed_from_a_part_of_its_spectrum(tmp_path):
    before, after = percentages("reconstruct_mri.py", tmp_path / "picture.png", needs=["matplotlib"])
    assert after < 5 < 25 < before
    assert is_picture(tmp_path / "picture.png")


def test_a_volume_is_deconvolved(tmp_path):
    before, after = percentages("deconvolve_volume.py", tmp_path / "picture.png", needs=["matplotlib"])
    assert after < before / 2
    assert is_picture(tmp_path / "picture.png")


def test_a_zarr_volume_is_segmented(tmp_path):
    found = percentages("segment_zarr.py", "--size", "96", "--folder", tmp_path, needs=["dask", "zarr", "matplotlib"])
    assert found[-1] > 90
    assert is_picture(tmp_path / "segment_zarr.png")


def test_a_published_recogniser_learns_to_read_displays(tmp_path):
    _, before, _, after = percentages("finetune_ocr.py", tmp_path / "ocr.onnx", needs=["onnx", "rapidocr_onnxruntime"])
    assert after < 15 < 60 < before


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype(np.uint8).tobytes()


def test_made_up_fashion_is_learnt_and_predicted_from_a_file(tmp_path):
    rng = np.random.default_rng(0)
    patterns = rng.integers(2, size=(10, 7, 7)).repeat(4, axis=1).repeat(4, axis=2) * 200
    for part, count in (("train", 420), ("t10k", 50)):
        labels = rng.integers(10, size=count)
        images = patterns[labels] + rng.integers(50, size=(count, 28, 28))
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images)))
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(idx(labels))
    in_floats, in_bytes = percentages("train_fashion.py", tmp_path, "--epochs", "6", "--out", tmp_path / "out")[-2:]
    assert min(in_floats, in_bytes) > 90


def test_missing_and_cut_fashion_files_are_named(tmp_path):
    assert "has neither train-images-idx3-ubyte nor" in run("train_fashion.py", tmp_path).stderr
    (tmp_path / "train-images-idx3-ubyte").write_bytes(idx(np.ones((2, 28, 28)))[:-1])
    assert run("train_fashion.py", tmp_path).stderr.startswith(f"cannot read {tmp_path / 'train-images-idx3-ubyte'}")
