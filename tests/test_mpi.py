"""Data-parallel training under a real mpiexec."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

PROGRAM = Path(__file__).parent / "programs" / "mpi_fit.py"
MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}")

pytestmark = pytest.mark.skipif(not (MPIEXEC and find_spec("mpi4py")), reason="needs mpi4py and mpiexec")


def launch(job, folder):
    command = [MPIEXEC, "-n", "2", sys.executable, PROGRAM, job, folder, "mpi"]
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    # The limit only keeps a hang from lasting for ever.
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=900)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    alone, together = tmp_path_factory.mktemp("alone"), tmp_path_factory.mktemp("together")
    subprocess.run([sys.executable, PROGRAM, "train", alone], check=True)
    ended = launch("train", together)
    assert ended.returncode == 0, ended.stderr
    results = [dict(np.load(path)) for path in (alone / "rank0.npz", together / "rank0.npz", together / "rank1.npz")]
    return *results, together


WEIGHTED = ["weighted_means", "guarded_divisor", "normalised_weights"]
SYNCED = ["whole_batch_norm", "whole_batch_norm_summed"]


@pytest.mark.parametrize(
    "run", ["last_batch_of_one", "odd_batches", "summed_loss", "given_batches", "stopped", *WEIGHTED, *SYNCED]
)
def test_two_ranks_get_the_result_of_one_process(trained, run):
    alone, first, second, _ = trained
    assert_allclose(first[run], alone[run], rtol=1e-10, atol=1e-12)
    assert_array_equal(first[run], second[run])


def test_one_rank_writes_a_checkpoint_from_which_all_resume(trained):
    _, first, second, folder = trained
    assert [path.name for path in folder.glob("checkpoint*")] == ["checkpoint0"]
    assert_array_equal(first["resumed"], first["unbroken"])
    assert_array_equal(second["resumed"], first["unbroken"])


def test_each_rank_has_its_own_dropout_masks_and_its_share_of_the_cores(trained):
    _, first, _, _ = trained
    assert set(first["kept"]) == {0, 1, 2}
    assert 1 <= first["threads"][0] <= max(os.cpu_count() // 2, 1)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("fail", "ZeroDivisionError"),
        ("unsplittable", "neither a mean nor a sum"),
        ("learned_divisor", "depends on no variable"),
        ("shards", "ranks hold different examples"),
    ],
)
def test_an_error_ends_the_job(tmp_path, job, message):
    ended = launch(job, tmp_path)
    assert ended.returncode != 0 and message in ended.stderr
