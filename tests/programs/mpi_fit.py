"""Run by test_mpi.py, alone and under mpiexec: python mpi_fit.py JOB FOLDER [mpi]"""

import sys
from pathlib import Path

import numpy as np

import stridewise as sw
from stridewise.core.settings import current_settings
from stridewise.train import ranks

job, folder, comm, rank = sys.argv[1], Path(sys.argv[2]), None, 0
if sys.argv[3:]:
    from mpi4py import MPI

    class Narrow(MPI.Intracomm):
        """Refuses a long message, as Open MPI does from 2 GiB."""

        def bcast(self, value):
            assert len(MPI.pickle.dumps(value)) <= ranks.MAX_MESSAGE_BYTES
            return super().bcast(value)

        def Bcast(self, buffer):
            assert buffer.nbytes <= ranks.MAX_MESSAGE_BYTES
            super().Bcast(buffer)

        def Allreduce(self, source, buffer):
            assert buffer.nbytes <= ranks.MAX_MESSAGE_BYTES
            super().Allreduce(source, buffer)

    ranks.MAX_MESSAGE_BYTES = 200
    comm, rank = Narrow(MPI.COMM_WORLD), MPI.COMM_WORLD.rank

rng = np.random.default_rng(0)
DATA = {"x": rng.standard_normal((23, 2, 6)), "y": rng.integers(3, size=23)}


def model(reduce=np.mean, stateful=False, seed=rank):
    g = sw.Graph()
    h = np.tanh(sw.layers.conv(g.placeholder("x", (None, 2, 6), "float64"), 4, 3, seed=seed))
    h = sw.layers.dropout(sw.layers.batch_norm(h)) if stateful else h
    logits, y = sw.layers.dense(h.reshape(h.shape[0], -1), 3), g.placeholder("y", (None,), "int64")
    reduce(sw.softmax_cross_entropy(logits, y, reduction="none")).named("loss")
    (logits.argmax(axis=1) == y).named("accuracy")
    return g


def weighted(divide):
    """A model whose loss is `divide(losses, weights)` and a penalty. Most weights are 0, so some ranks get none."""

    def reduce(losses):
        g = losses.graph
        return divide(losses, np.where(g["y"] == 2, 0.7, 0.0)) + 0.1 * (g["conv/weight"] ** 2).sum()

    return model(reduce)


def normalised(reduce=np.mean):
    g = sw.Graph()
    h = np.tanh(sw.layers.batch_norm(sw.layers.conv(g.placeholder("x", (None, 2, 6), "float64"), 4, 3)))
    logits, y = sw.layers.batch_norm(sw.layers.dense(h.mean(2), 3)), g.placeholder("y", (None,), "int64")
    reduce(sw.softmax_cross_entropy(logits, y, reduction="none")).named("loss")
    (logits.argmax(axis=1) == y).named("accuracy")
    return g


def two_library_means(losses, weights):
    by_weight = sw.squared_error(losses, losses * 0, weights + 0.1, reduction="mean_by_weight")
    return 0.1 * by_weight + sw.squared_error(losses, losses * 0, weights)


def fit(g, data=DATA, **options):
    optimizer = sw.optim.SGD(0.05, 0.9, clip_norm=3)
    options = {"epochs": 3, "batch_size": 11, "validation": DATA, "metrics": ["accuracy"], **options}
    history = g.fit("loss", data, optimizer=optimizer, comm=comm, progress=False, **options)
    arrays = [node.value.ravel() for node in g.nodes.values() if node.kind in ("variable", "state")]
    return np.concatenate([*arrays, *history.values()])


def stop_on_last_rank(training):
    if training.epoch == 2 and rank == (comm.size - 1 if comm else 0):
        training.stop()


def masks_and_threads():
    g, threads = sw.Graph(), []
    # Each weight's gradient counts the ranks that kept its element.
    (sw.layers.dropout(g.placeholder("x", (None, 200))) * g.variable("w", np.zeros(200))).sum().named("loss")
    note = [lambda training: threads.append(current_settings().threads or 0)]
    g.fit("loss", {"x": np.ones((2, 200))}, optimizer=sw.optim.SGD(0.5), comm=comm, callbacks=note, progress=False)
    return {"kept": -g["w"].value, "threads": threads}


if job == "train":
    own = folder / f"checkpoint{rank}"
    batches = [{name: array[start : start + 7] for name, array in DATA.items()} for start in range(0, 23, 7)]
    fit(model(stateful=True), epochs=2, callbacks=[sw.callbacks.Checkpoint(own)])
    np.savez(
        folder / f"rank{rank}.npz",
        last_batch_of_one=fit(model()),
        odd_batches=fit(model(), batch_size=5),
        summed_loss=fit(model(np.sum)),
        weighted_means=fit(weighted(two_library_means)),
        guarded_divisor=fit(weighted(lambda x, w: (x * w).sum() / np.maximum(w.sum(), 0.5)), batch_size=5),
        normalised_weights=fit(weighted(lambda x, w: (x * (w + 1) / (w + 1).mean()).mean())),
        whole_batch_norm=fit(normalised(), sync_batch_norm=True),
        whole_batch_norm_summed=fit(normalised(np.sum), batch_size=5, sync_batch_norm=True),
        given_batches=fit(model(), batches),
        stopped=fit(model(), callbacks=[stop_on_last_rank]),
        unbroken=fit(model(stateful=True)),
        resumed=fit(model(stateful=True, seed=7), resume=own),
        **masks_and_threads(),
    )
elif job == "fail":
    fit(model(), callbacks=[lambda training: 1 / (1 - rank)])
elif job == "unsplittable":
    fit(model(lambda losses: np.sqrt(losses.sum())))
elif job == "learned_divisor":
    fit(model(lambda losses: (losses**2).sum() / losses.sum()))
elif job == "shards":
    fit(model(), {name: array[rank:22:2] for name, array in DATA.items()})
