"""Filter a Zarr volume into another through Dask, and print the time and the process's peak memory.

python benchmarks/larger_than_memory.py [--size 1024] [--chunk 128] [--folder /tmp]
"""

import argparse
import resource
import sys
import tempfile
import time

import dask.array as da
import numpy as np
import zarr
from dask.diagnostics import ProgressBar

from stridewise import ndimage

SIGMA = 2


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", type=int, default=1024, help="float32 voxels along each axis")
    parser.add_argument("--chunk", type=int, default=128, help="it must divide the size")
    parser.add_argument("--folder", help="where to put the two volumes for a time")
    chosen = parser.parse_args()
    size, chunk = chosen.size, chosen.chunk

    with tempfile.TemporaryDirectory(dir=chosen.folder) as folder:
        layout = {"shape": (size,) * 3, "chunks": (chunk,) * 3, "dtype": "float32", "compressors": None}
        source, target = (zarr.create_array(f"{folder}/{name}.zarr", **layout) for name in ("source", "target"))
        noise = np.random.default_rng(0).random((chunk,) * 3, np.float32)
        for index in np.ndindex((size // chunk,) * 3):
            source.blocks[index] = noise + np.float32(sum(index))

        start = time.perf_counter()
        with ProgressBar():
            ndimage.gaussian_filter(da.from_zarr(source), SIGMA).store(target, lock=False)
        seconds, peak = time.perf_counter() - start, peak_bytes()

        # Eight chunks meet in this corner.
        corner, inside = (slice(chunk + 16),) * 3, (slice(chunk + 16 - 4 * SIGMA),) * 3
        np.testing.assert_allclose(target[inside], ndimage.gaussian_filter(source[corner], SIGMA)[inside], 1e-5)
    print(f"{source.nbytes / 2**30:.1f} GiB in chunks of {chunk}: {seconds:.1f} s, peak memory {peak / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
