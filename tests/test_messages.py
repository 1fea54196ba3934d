"""An error message stays short, however large the value that it complains of."""

import numpy as np
import pytest

import stridewise as sw

X = np.ones((1, 1, 4))
LARGE = {"bytes": b"\x08\x00" * 50_000, "text": "model" * 20_000, "list": ["x" * 1000] * 1000}


def node():
    return sw.Graph().placeholder("x", (None, 4))


CALLS = {
    "load": sw.load,
    "save": lambda value: sw.Graph().save(value),
    "integer": lambda value: sw.conv(X, X, groups=value),
    "per_axis": lambda value: sw.max_pool(X, value),
    "padding": lambda value: sw.conv(X, X, padding=value),
    "choice": lambda value: sw.squared_error(X, X, reduction=value),
    "real": lambda value: sw.optim.Adam(eps=value),
    "dtype": lambda value: sw.Graph().placeholder("x", (), value),
    "name": lambda value: sw.Graph()[value],
    "output": lambda value: node().graph.run({}, value),
    "optimizer": lambda value: node().graph.fit("x", {}, optimizer=value),
    "axes": lambda value: node().sum(axis=[0] * len(value)),
    "shape": lambda value: node().reshape([-1] * len(value)),
    "node": lambda value: bool(node().named(str(value))),
}


@pytest.mark.parametrize("value", LARGE.values(), ids=LARGE)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_large_value_is_not_quoted_in_full(call, value):
    with pytest.raises((TypeError, ValueError)) as raised:
        call(value)
    assert len(str(raised.value)) < 1000


def test_a_files_contents_are_told_from_its_path(tmp_path):
    sw.Graph().save(tmp_path / "empty")
    with pytest.raises(TypeError, match=r"load: takes the path of a file.*not its contents, but got b'"):
        sw.load((tmp_path / "empty").read_bytes())
