"""Saving and loading graphs."""

import errno
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.dialects import chainer
from stridewise.storage.attributes import decode_op, encode_op
from stridewise.storage.graphs import FORMAT_VERSION, checking, describe, rebuild

from harness import all_records, as_list

FEEDS = {"x": np.random.default_rng(0).standard_normal((3, 2, 7))}


def peer():
    """The safetensors package, an independent reader and writer of the container."""
    pytest.importorskip("safetensors.numpy")
    return sys.modules["safetensors"]


def model():
    g = sw.Graph()
    x = g.placeholder("x", ("batch", 2, None))
    h = sw.layers.dropout(sw.layers.batch_norm(sw.layers.conv(x, 4, 3, stride=2, padding="same")), 0.5)
    y = sw.lp_pool(h, 2, p=np.inf, ceil_mode=True).reshape(x.shape[0], -1).named("y")
    g.outputs = [y, g.gradients(y, x)[0].named("dx")]
    g["conv/bias"].freeze()
    return g


@pytest.fixture
def path(tmp_path):
    model().save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("how", ["file", "copy", "pickle"])
def test_a_graph_comes_back_whole_and_goes_on_alike(path, how):
    g = model()
    g.training = True
    g.run(FEEDS)
    g.save(path)
    twin = sw.load(str(path)) if how == "file" else g.copy() if how == "copy" else pickle.loads(pickle.dumps(g))
    assert list(twin) == list(g) and twin.summary() == g.summary() and "conv/bias" in twin.constants
    for training in (None, None, False):
        ours, theirs = g.run(FEEDS, training=training), twin.run(FEEDS, training=training)
        assert list(theirs) == ["y", "dx"]
        assert all(ours[name].tobytes() == theirs[name].tobytes() for name in ours)
    twin["conv/weight"].value = np.zeros((4, 2, 3))
    assert g["conv/weight"].value.any()


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_file_of_each_format_version_runs_and_resumes(version, tmp_path):
    file = Path(__file__).parent / "fixtures" / f"format-{version}.safetensors"
    g, record = sw.load(file), json.loads(file.with_suffix(".json").read_text())
    g.save(tmp_path / "again")
    assert f'"format_version":"{version}"'.encode() in (tmp_path / "again").read_bytes()
    results = g.run(record["data"])
    assert list(results) == list(record["results"])
    for name, expected in record["results"].items():
        assert_allclose(results[name], expected, rtol=1e-6, atol=1e-12)
    history = g.fit("loss", record["data"], optimizer=sw.optim.Adam(0.01), epochs=3, batch_size=2, resume=file)
    assert_allclose(history["loss"], record["history"]["loss"], rtol=1e-6)


@pytest.mark.parametrize("record", all_records(), ids=lambda record: record.name)
@settings(max_examples=4)
@given(data=st.data())
def test_every_op_and_its_gradient_survive(record, data):
    case, g = data.draw(record.cases), sw.Graph()
    inputs = [g.variable(f"x{i}", array) for i, array in enumerate(case.draw(np.random.default_rng(0)))]
    results = [y for y in as_list(case.bind(record.function)(*inputs)) if y in g and y.dtype.kind == "f"]
    g.gradients(results, inputs)
    for op in (call.op for call in g.calls if call.op):
        assert decode_op(json.loads(json.dumps(encode_op(op), allow_nan=False))) == op
    assert g.copy().summary() == g.summary()


def test_a_plain_import_knows_every_op_that_a_file_can_name():
    code = """
import importlib, pkgutil, stridewise as sw
from stridewise.core.op import OPS
sw.load
at_first = set(OPS)
for package in ("ops", "dialects"):
    for module in pkgutil.walk_packages([f"{sw.__path__[0]}/{package}"], f"stridewise.{package}."):
        if "onnxruntime" not in module.name:  # It needs an extra, and defines no op.
            importlib.import_module(module.name)
assert not (late := {name for name in set(OPS) - at_first if OPS[name].is_saved}), late
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "uint64", "float16", "bfloat16", ">f4", "float64"])
def test_arrays_of_every_type_and_shape(path, dtype):
    g = sw.Graph()
    for number, array in enumerate([np.array(1), np.zeros((0, 3)), np.array([[0, 1, 1], [0, 0, 1]]).T]):
        g.constant(f"c{number}", array, dtype)
    g.save(path)
    for name, node in sw.load(path).constants.items():
        assert_array_equal(node.value, g[name].value, strict=True)
        assert_array_equal(peer().numpy.load_file(path)[name], node.value, strict=True)


def test_bfloat16_loads_in_a_process_that_has_not_imported_it(path):
    (g := sw.Graph()).variable("w", [1.5], "bfloat16")
    g.save(path)
    code = "import sys, stridewise as sw; assert sw.load(sys.argv[1])['w'].value[0] == 1.5"
    subprocess.run([sys.executable, "-c", code, path], check=True)


def test_any_string_is_a_name(path):
    names = ["__metadata__", "__metadata___", "a/b:0", '"\\\n\0', "重み", "\ud800", "\\ud800", " "]
    g = sw.Graph()
    for number, name in enumerate(names):
        g.variable(name, float(number))
    g.save(path)
    assert {name: node.value for name, node in sw.load(path).variables.items()} == {n: i for i, n in enumerate(names)}


def test_other_programs_can_read_the_weights(path):
    assert_array_equal(peer().numpy.load_file(path)["conv/weight"], model()["conv/weight"].value)


def test_a_truncated_file_says_so(path):
    whole = path.read_bytes()
    for size in (0, 1, 7, 8, 9, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="is truncated"):
            sw.load(path)


@pytest.mark.parametrize(
    "content", [b"text", b"version https://git-lfs", b"\x80\x04\x95\x05\0\0\0\0\0\0\0]\x94.", None]
)
def test_a_foreign_file_says_so(path, content):
    path.write_bytes(content or peer().numpy.save({"w": np.ones(2)}))
    with pytest.raises(ValueError, match="not a stridewise graph"):
        sw.load(path)


def rewrite(path, change):
    tensors = {key: array.copy() for key, array in peer().numpy.load_file(path).items()}
    with peer().safe_open(path, "np") as file:
        metadata = file.metadata()
    structure = json.loads(metadata.pop("graph"))
    change(structure, tensors, metadata)
    path.write_bytes(peer().numpy.save(tensors, {"graph": json.dumps(structure), **metadata}))


def test_a_newer_file_says_so(path):
    rewrite(path, lambda structure, tensors, metadata: metadata.update(format_version="3", graph="?"))
    with pytest.raises(ValueError, match=r"newer.*version is 3"):
        sw.load(path)


# Multiplied out, these would have 2**60 terms.
SUMS = [{"floordiv": [{"size": [[1, f"n{i}"], [1]]}, 1]} for i in range(60)]


def resize_weight(structure, tensors, metadata):
    structure["nodes"][1]["shape"], tensors["conv/weight"] = [4, 5, 3], np.ones((4, 5, 3), np.float32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s, t, m: t.pop("conv/weight"), "'conv/weight' is missing"),
        (lambda s, t, m: t.update({"conv/weight": np.ones(3, np.float32)}), r"its tensor is float32 \(3,\)"),
        (resize_weight, "node 'conv'.*2 channels"),
        (lambda s, t, m: s["ops"][0].update(name="os.system"), "'os.system', which is unknown"),
        (lambda s, t, m: s["ops"][0]["attributes"].update(groups="2"), "cannot have groups='2'"),
        (lambda s, t, m: s["ops"][0]["attributes"].update(novelty=0), "no 'novelty'; upgrade"),
        (lambda s, t, m: s["ops"][0]["attributes"].update(groups=0), "groups=0"),
        (lambda s, t, m: s["ops"][0].update(name="fused", attributes={}), "'fused', which only the optimiser"),
        (lambda s, t, m: s["ops"][0].update(name="elementwise", attributes={"function": "eval"}), "no function"),
        (lambda s, t, m: s["ops"][0]["attributes"].update(groups=10**30), "too large"),
        (lambda s, t, m: s["ops"][0]["attributes"]["window"]["fields"].update(stride=[2**40]), "above"),
        (lambda s, t, m: s["ops"][0]["attributes"]["window"]["fields"].update(stride=[]), "one entry for each"),
        (lambda s, t, m: s["ops"][0]["attributes"]["window"]["fields"].update(padding=[[2**62, 0]]), "at most"),
        (lambda s, t, m: s["nodes"][0].update(shape=[{"size": [[1, *SUMS]]}]), "terms"),
        (lambda s, t, m: s["ops"][0]["attributes"]["window"].update(record="Popen"), "not an attribute"),
        (lambda s, t, m: s["ops"][0]["attributes"]["window"]["fields"].update(stride=[-1]), "below 1"),
        (lambda s, t, m: s["nodes"][3].update(inputs=[3, 1]), "no earlier node with the number 3"),
        (lambda s, t, m: s["nodes"][3].update(inputs=[-1, 1]), "no earlier node"),
        (lambda s, t, m: s["nodes"][3].update(names=["x"]), "'x' already belongs"),
        (lambda s, t, m: s["nodes"][0].update(shape=[1.5]), "has the shape"),
        (lambda s, t, m: s["nodes"][0].update(dtype="object"), "dtype must be"),
        (lambda s, t, m: s.pop("nodes"), "lacks 'nodes'"),
        (lambda s, t, m: m.update(graph="{"), "Expecting"),
        (lambda s, t, m: m.update(graph="[" * 100_000), "recursion"),
    ],
)
def test_an_inconsistent_file_says_what_is_wrong(path, change, message):
    rewrite(path, change)
    with pytest.raises(ValueError, match=f"is inconsistent: .*{message}"):
        sw.load(path)


def spoilt(value):
    """Copies of an op's attributes, each with one part replaced by something that no function would put there."""
    if isinstance(value, dict):
        yield from ({**value, key: bad} for key, part in value.items() for bad in spoilt(part))
    elif isinstance(value, list):
        yield from (value[1:], value + value[:1])
        yield from ([bad, *value[1:]] for part in value[:1] for bad in spoilt(part))
    elif isinstance(value, str):
        yield "unheard_of"
    elif isinstance(value, bool):
        yield not value
    elif value is not None:
        yield from (-7, 0, 2**62, 10**30)
        if isinstance(value, float):
            yield {"float": "nan"}


EDITABLE = {
    "conv": lambda x: sw.conv(x, np.ones((2, 2, 2)), padding=1),
    "max_pool": lambda x: chainer.max_pooling_1d(x, 2, pad=1, return_indices=True)[0],
    "avg_pool": lambda x: sw.avg_pool(x, 2),
    "adaptive_pool": lambda x: sw.adaptive_max_pool(x, 3),
    "lp_pool": lambda x: sw.lp_pool(x, 2),
    "im2col": lambda x: sw.im2col(x, 2),
    "grey_dilation": lambda x: sw.grey_dilation(x, np.ones((2, 2))),
    "upsample": lambda x: sw.upsample(x, 2, mode="linear"),
    "local_response_norm": lambda x: sw.local_response_norm(x, 3),
    "batch_norm": lambda x: sw.batch_norm(x, np.ones(2), np.ones(2)),
    "dropout": lambda x: sw.dropout(x, 0.5, seed=0),
    "cross_entropy": lambda x: sw.softmax_cross_entropy(x, np.zeros((1, 4), int)),
    "pad": lambda x: np.pad(x, 1),
    "take": lambda x: np.take(np.cumsum(x, 1), [1], 2).T,
}


@pytest.mark.parametrize("function", EDITABLE.values(), ids=EDITABLE)
def test_an_edited_attribute_is_refused_or_gives_a_graph_that_runs(function):
    g, tensors = sw.Graph(), {}
    x = g.variable("x", np.arange(8.0).reshape(1, 2, 4))
    g.gradients(function(x), x)
    structure = describe(g, tensors)
    for number, op in enumerate(structure["ops"]):
        for attributes in spoilt(op["attributes"]):
            ops = [*structure["ops"][:number], {**op, "attributes": attributes}, *structure["ops"][number + 1 :]]
            try:
                with checking("edited"):
                    rebuild(edited := sw.Graph(), {**structure, "ops": ops}, tensors)
            except ValueError:
                continue
            try:
                results = edited.run({}, list(edited))
            except ValueError as error:
                # Sizes that the public functions record as well, and indices, are judged by a run.
                assert re.search("over the limit|ind(ex|ices)", str(error)), ops[number]
            else:
                assert all(array.shape == edited[name].shape for name, array in results.items()), ops[number]


def test_a_damaged_header_never_raises_anything_but_value_error(path):
    whole, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[rng.integers(8 + int.from_bytes(whole[:8], "little"))] = rng.choice(list(b'019-"[{,x\xff'))
        path.write_bytes(damaged)
        try:
            sw.load(path)
        except ValueError:
            refused += 1
    assert refused > 100


@pytest.fixture
def checkpoint(tmp_path):
    """A small checkpoint, and a function that resumes from it."""
    path, g = tmp_path / "run.ckpt", sw.Graph()
    (g.placeholder("x", (None, 2)) * g.variable("w", np.float32([1, 2]))).sum().named("loss")

    def fit(**options):
        return g.fit("loss", {"x": np.ones((2, 2))}, optimizer=sw.optim.Adam(), progress=False, **options)

    fit(callbacks=[sw.callbacks.Checkpoint(path)])
    return path, lambda: fit(resume=path)


def test_a_flipped_bit_in_any_byte_is_refused(checkpoint):
    path, resume = checkpoint
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    with open(path, "r+b", buffering=0) as file:
        for position, byte in enumerate(whole):
            file.seek(position)
            file.write(bytes([byte ^ 1 << int(rng.integers(7))]))
            with pytest.raises(ValueError, match=re.escape(str(path))):
                sw.load(path)
            file.seek(position)
            file.write(bytes([byte]))
    assert len(resume()["loss"]) == 1


def test_a_zeroed_tail_is_refused(checkpoint):
    path, resume = checkpoint
    path.write_bytes(path.read_bytes()[:-6] + bytes(6))
    with pytest.raises(ValueError, match=r"is damaged: the tensor .checkpoint/optimizer/"):
        resume()


def test_the_checksums_are_as_documented(path):
    with peer().safe_open(path, "np") as file:
        metadata, weight = file.metadata(), file.get_tensor("conv/weight")
    assert json.loads(metadata["tensor_checksums"])["conv/weight"] == zlib.crc32(b"F32[4,2,3]" + weight.tobytes())
    listed = json.loads(metadata.pop("metadata_checksums"))
    assert listed == {key: zlib.crc32(text.encode()) for key, text in metadata.items()}


def test_an_edited_file_opens_once_its_checksums_are_removed(path):
    rewrite(path, lambda structure, tensors, metadata: tensors["conv/weight"].fill(3))
    with pytest.raises(ValueError, match="is damaged"):
        sw.load(path)
    rewrite(path, lambda s, t, metadata: [metadata.pop(f"{part}_checksums") for part in ("tensor", "metadata")])
    assert (sw.load(path)["conv/weight"].value == 3).all()


def test_a_callbacks_arrays_are_kept_in_any_layout(checkpoint):
    path, _ = checkpoint
    table = np.arange(6.0).reshape(2, 3)
    kept = {"swapped": table.astype(">f4"), "strided": table.T[::-1], "wide": np.broadcast_to(np.int8(7), 3), "one": 1}

    def save(training):
        training.kept |= kept
        training.save(path)

    sw.load(path).fit("loss", {"x": table.T}, optimizer=sw.optim.SGD(), callbacks=[save], progress=False)
    for name, array in kept.items():
        assert_array_equal(peer().numpy.load_file(path)[f"checkpoint/kept/{name}"], array)


IN_LITTLE_MEMORY = """
import resource, sys, numpy as np, stridewise as sw
def spare(megabytes):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), resource.getrlimit(resource.RLIMIT_AS)[1]))
g = sw.Graph()
g.variable("w", np.ones(64 << 17))
spare(8)
g.save(sys.argv[1])
try:
    sw.load(sys.argv[1])
    sys.exit("64 MB were loaded into 8")
except MemoryError:
    spare(64 + 8)
    assert sw.load(sys.argv[1])["w"].value.sum() == 64 << 17
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_saving_and_loading_need_little_beyond_the_arrays(path):
    subprocess.run([sys.executable, "-c", IN_LITTLE_MEMORY, path], check=True)


SAVE_UNDER_A_SIZE_LIMIT = """
import resource, signal, sys, numpy as np, stridewise as sw
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
g = sw.Graph()
g.variable("w", np.ones(1 << 20))
try:
    g.save(sys.argv[1])
except OSError as error:
    sys.exit(error.errno)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs resource limits")
@pytest.mark.parametrize("killed", [False, True])
def test_a_full_disk_or_a_kill_in_the_middle_leaves_the_old_file(path, killed):
    old = path.read_bytes()
    ended = subprocess.run([sys.executable, "-c", SAVE_UNDER_A_SIZE_LIMIT, path, "SIG_DFL" if killed else "SIG_IGN"])
    assert ended.returncode == (-signal.SIGXFSZ if killed else errno.EFBIG)
    assert path.read_bytes() == old
    assert killed or list(path.parent.iterdir()) == [path]


def test_saving_follows_links_and_keeps_permissions(path):
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    sw.Graph().save(link)
    assert link.is_symlink() and not list(sw.load(path)) and path.stat().st_mode & 0o777 == 0o640
    with pytest.raises(IsADirectoryError):
        sw.Graph().save(path.parent)
    with pytest.raises(FileNotFoundError):
        sw.load(path.with_name("absent"))


def test_a_graph_never_replaces_an_onnx_model(tmp_path):
    (path := tmp_path / "model.ONNX").write_bytes(b"original")
    with pytest.raises(ValueError, match=r"use stridewise\.onnx\.save"):
        model().save(path)
    assert path.read_bytes() == b"original"


def test_a_folder_that_is_not_there_does_not_become_a_file(tmp_path):
    with pytest.raises(IsADirectoryError):
        model().save(f"{tmp_path}/models/")
    assert not list(tmp_path.iterdir())


def test_a_read_only_file_is_kept(path, monkeypatch):
    old = path.read_bytes()
    path.chmod(0o444)
    if os.access(path, os.W_OK):  # The superuser may write to anything.
        monkeypatch.setattr(os, "access", lambda place, mode: os.stat(place).st_mode & 0o200)
    with pytest.raises(PermissionError, match="is read-only"):
        sw.Graph().save(path)
    assert path.read_bytes() == old


def test_a_number_is_no_path():
    with pytest.raises(TypeError, match="PathLike"):
        sw.load(999)


def test_a_pickle_that_names_the_releases_module_loads():
    g = model()
    pickled = pickle.dumps(g, protocol=2)
    assert b"cstridewise.graph\n_rebuilt\n" in pickled
    twin = pickle.loads(pickled.replace(b"cstridewise.graph\n", b"cstridewise.train.graph\n"))
    assert type(twin) is sw.Graph
    assert list(twin) == list(g)
    assert_array_equal(twin["conv/weight"].value, g["conv/weight"].value)
