"""What real CuPy can confirm without a card: that every kernel compiles, and that the stand-in promises no more."""

import inspect
import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest

from stridewise.backends.cuda import dense, tiling, windows
from stridewise.backends.cuda.sources import OPTIONS, RANKS, UINT64, Unit, compiled_rank
from stridewise.core.arguments import MAX_RANK
from stridewise.core.dtypes import FLOAT32, FLOAT64, INT32, INT64
from stridewise.core.window import Axis

from hosted.kernels import kernel_names

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def real():
    return pytest.importorskip("cupy")


def units():
    """Each file at each rank and in each type, with and without a fixed window, and each tile of a product."""
    types = itertools.cycle([FLOAT32, FLOAT64])
    for rank in RANKS:
        for file in ("pooling", "columns", "depthwise", "maximum"):
            yield windows.window_unit(file, rank, next(types))
        index, dtype = (INT64, FLOAT64) if rank > 2 else (INT32, next(types))
        yield dense.product_unit(rank, dtype, index, tiling.TILES[0], dense.Layout(True, True, False))
    fixed = [Axis(9, 5, 3, 2, 1, 1, 1)] * 2
    for file in ("pooling", "depthwise", "maximum"):
        yield windows.window_unit(file, 2, FLOAT32, INT32, fixed, 0, 4)
    for number, tile in enumerate(tiling.TILES):
        yield dense.product_unit(2 + number % 2, FLOAT32, INT32, tile, dense.Layout(False, *[number % 3 == 0] * 2))
    yield from (windows.window_unit("maximum", 2, dtype) for dtype in (INT64, UINT64))
    yield windows.window_unit("scatter", 1, FLOAT32)
    yield Unit(("parts.cu",), 1, FLOAT32, INT64)


# Before sm_80 there are no asynchronous copies.
@pytest.mark.parametrize(
    ("unit", "architecture"),
    list(zip(units(), itertools.cycle(["75", "80", "90"]), strict=False)),
    ids=lambda value: f"{value.files[-1]}-{value.rank}-{value.dtype}" if isinstance(value, Unit) else value,
)
def test_cuda_kernels_compile(real, unit, architecture):
    from cuda.bindings import nvrtc

    def checked(status, *values):
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS
        return values[0] if values else None

    def fetch(what):
        text = bytearray(checked(*getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
        checked(*getattr(nvrtc, f"nvrtcGet{what}")(program, text))
        return bytes(text)

    # CuPy adds -ftz to every compilation.
    options = [option.encode() for option in (*OPTIONS, "-ftz=true", f"-arch=sm_{architecture}")]
    program = checked(*nvrtc.nvrtcCreateProgram(unit.source().encode(), b"kernels.cu", 0, [], []))
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    assert not fetch("ProgramLog").strip(b" \0").decode(), "neither errors nor warnings"
    checked(status)
    assembly = fetch("PTX").decode()
    assert fetch("CUBIN").startswith(b"\x7fELF")
    checked(*nvrtc.nvrtcDestroyProgram(program))
    assert sorted(re.findall(r"\.entry (\w+)", assembly)) == sorted(kernel_names(unit.source()))
    assert not re.search(r"\b(atom|red)\.", assembly), "atomic sums would not repeat"


def test_cuda_every_rank_has_an_instantiation():
    assert all(compiled_rank(rank) >= rank for rank in range(1, MAX_RANK + 1))
    with pytest.raises(NotImplementedError, match="17 spatial axes"):
        compiled_rank(MAX_RANK + 1)


def unfaithful(own, real):
    """The parameters of `own` that `real` lacks, or has at another place or with another default."""
    theirs = inspect.signature(real).parameters
    for place, (name, parameter) in enumerate(inspect.signature(own).parameters.items()):
        in_place = parameter.kind is parameter.KEYWORD_ONLY or list(theirs)[place : place + 1] == [name]
        if name not in theirs or not in_place or parameter.default not in (parameter.empty, theirs[name].default):
            yield name


def test_cuda_stand_in_has_only_what_cupy_has(real, stand_in):
    for own, theirs in (
        (stand_in, real),
        *((getattr(stand_in, n), getattr(real, n)) for n in ("linalg", "fft", "cuda")),
    ):
        for name, value in vars(own).items():
            if getattr(value, "is_ufunc", False):
                assert isinstance(getattr(theirs, name), real.ufunc) or name == "matmul", name
            elif inspect.isfunction(value):
                assert not list(unfaithful(value, getattr(theirs, name))), name
            elif not name.startswith("_"):
                assert hasattr(theirs, name), name
    assert set(vars(stand_in.cuda.runtime)) <= set(dir(real.cuda.runtime))
    names = {name for name in vars(stand_in.ndarray) if not re.match("_[a-z]", name)} - {"__dict__", "__weakref__"}
    assert names - {"__firstlineno__", "__static_attributes__"} <= set(dir(real.ndarray))
    assert real.ndarray.__module__ == stand_in.ndarray.__module__


def test_cuda_an_unfaithful_stand_in_is_noticed():
    assert list(unfaithful(lambda a, c, b=1, *, d=0: 0, lambda a, b=2, c=0: 0)) == ["c", "b", "d"]


@pytest.mark.parametrize(
    "command", [["-m", "pytest", "tests/cuda", "--gpu"], ["benchmarks/race_cuda.py"]], ids=["suite", "race"]
)
def test_cuda_commands_say_why_they_do_nothing_without_a_gpu(command, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode and re.search(r"no (test|layer) was run, since .* GPU: \w+Error", done.stdout + done.stderr)
