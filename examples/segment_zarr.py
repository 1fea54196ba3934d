"""Train a 3-D U-Net to find cells in noise, and apply it to a Zarr volume block by block, without seams.

    python examples/segment_zarr.py [--size 256] [--folder .]

The volume is synthetic. It is written to cells.zarr, the result to found.zarr and a picture to segment_zarr.png.
Needs the `dask` extra, zarr and matplotlib.
"""

import argparse
from pathlib import Path

import dask.array as da
import numpy as np
from dask.diagnostics import ProgressBar
from matplotlib.figure import Figure

import stridewise as sw
from stridewise import layers, ndimage

CHUNK, PATCH = 64, 16


def specimen(size, seed):
    """Round cells, and a noisy picture of them. Both are lazy."""
    rng, shape = da.random.default_rng(seed), (size,) * 3
    cells = ndimage.gaussian_filter(rng.standard_normal(shape, chunks=CHUNK, dtype=np.float32), 4, mode="wrap") > 0.015
    return cells, cells + rng.standard_normal(shape, chunks=CHUNK, dtype=np.float32)


def u_net(x):
    def block(x, channels, seed):
        return sw.relu(layers.conv(x, channels, 3, padding="same", seed=seed))

    fine = block(x[:, None], 8, 1)
    coarse = block(block(sw.avg_pool(fine, 2), 16, 2), 16, 3)
    joined = np.concatenate([fine, layers.conv_transpose(coarse, 8, 2, stride=2, seed=4)], axis=1)
    return layers.conv(sw.relu(joined), 1, 1, seed=5)[:, 0]


def patches(volume):
    count = len(volume) // PATCH
    return volume.reshape((count, PATCH) * 3).transpose(0, 2, 4, 1, 3, 5).reshape(-1, *(PATCH,) * 3)


def trained(epochs):
    """A graph from a batch of volumes of any even size to the chance that each voxel lies in a cell."""
    graph = sw.Graph()
    logits = u_net(graph.placeholder("volume", (None,) * 4))
    graph.outputs = sw.sigmoid(logits).named("chance")
    loss = sw.sigmoid_cross_entropy(logits, graph.placeholder("cells", (None,) * 4))
    cells, volume = map(patches, da.compute(*specimen(CHUNK, seed=1)))
    graph.fit(loss, {"volume": volume, "cells": cells}, optimizer=sw.optim.Adam(5e-3), epochs=epochs, batch_size=4)
    return graph


def draw(path, panels):
    figure = Figure(figsize=(3.2 * len(panels), 3.4), layout="constrained")
    for axes, (title, image) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.imshow(image, cmap="magma")
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", type=int, default=256, help="voxels along each axis, an even number")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--folder", type=Path, default=Path())
    chosen = parser.parse_args()
    source, target = (str(chosen.folder / name) for name in ("cells.zarr", "found.zarr"))

    graph = trained(chosen.epochs)
    cells, noisy = specimen(chosen.size, seed=2)
    with ProgressBar():
        print(f"Writing {source}")
        noisy.to_zarr(source, overwrite=True)
        print(f"Applying the network, into {target}")
        sw.dask.apply(graph, da.from_zarr(source)[None])[0].to_zarr(target, overwrite=True)

    volume, found = da.from_zarr(source), da.from_zarr(target)
    middle = min(CHUNK, chosen.size) // 2
    # Without halos, each block sees zeros where its neighbours are.
    apart = volume.map_blocks(lambda block: graph.run({"volume": block[None]})["chance"][0], meta=volume)
    image, chance, seamed, truth = da.compute(volume[middle], found[middle], apart[middle], cells[middle])
    print(f"voxels right in one slice: {np.mean((chance > 0.5) == truth):.1%}")
    panels = {"Noisy slice": image, "sw.dask.apply": chance, "Error of map_blocks": np.abs(seamed - chance)}
    draw(chosen.folder / "segment_zarr.png", panels)


if __name__ == "__main__":
    main()
