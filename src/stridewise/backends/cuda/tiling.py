"""Choosing the tile of an implicit matrix product, and the number of parts into which its depth is split."""

import functools
from typing import NamedTuple

from stridewise.backends.cuda.launch import count_blocks


class Tile(NamedTuple):
    """What a block and each of its threads compute. See kernels/product.cu."""

    rows: int
    columns: int
    own_rows: int
    own_columns: int
    resident_blocks: int  # That share a multiprocessor, in float32. This bounds a thread's registers.
    speed: float  # Its share of the peak rate, on a full card and a long depth.

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (self.own_rows * self.own_columns)


class Shape(NamedTuple):
    groups: int
    rows: int
    columns: int
    depth: int


TILES = [
    Tile(16, 64, 4, 4, 10, 0.30),
    Tile(4, 256, 4, 4, 5, 0.15),
    Tile(8, 128, 4, 4, 8, 0.22),
    Tile(16, 128, 8, 4, 8, 0.36),
    Tile(32, 128, 8, 4, 4, 0.48),
    Tile(32, 128, 8, 8, 6, 0.50),
    Tile(64, 64, 8, 4, 4, 0.52),
    Tile(64, 64, 8, 8, 6, 0.55),
    Tile(64, 128, 8, 8, 3, 0.62),
    Tile(128, 64, 8, 8, 3, 0.62),
    Tile(128, 128, 8, 8, 2, 0.66),
]

# Below this many multiplications a product costs only its launch, so one tile saves compiling the others.
SMALL_PRODUCT = 1 << 22

# A longer sum in float32 would drift, so it is split if the parts fit in this many bytes.
MAX_PART_DEPTH, MAX_PART_BYTES = 4096, 1 << 27

_SHARED_BYTES = 48 << 10
_LOCATED_TERMS = 128  # 2 * kLocated
_PART_COUNTS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128, 192, 256, 384, 512, 1024)

# The model counts the cycles of a multiprocessor.
_PRODUCTS_PER_CYCLE = 128
_FIXED_DEPTH = 32  # Locating a tile and storing it take as long as this many terms.
_BUSY_THREADS = 256  # Fewer leave a multiprocessor waiting.
_ADDING_CYCLES, _ADDED_BYTES_PER_CYCLE = 6000, 8


@functools.lru_cache(1024)
def choose(shape: Shape, result_size: int, itemsize: int, entry_bytes: int, processors: int) -> tuple[Tile, int]:
    """The tile and the number of parts that the model finds fastest."""
    most = max(MAX_PART_BYTES // (result_size * itemsize), 1)
    least = min(count_blocks(shape.depth, MAX_PART_DEPTH), most)
    if shape.groups * shape.rows * shape.columns * shape.depth < SMALL_PRODUCT:
        return TILES[0], least

    def cycles(choice: tuple[Tile, int]) -> float:
        tile, parts = choice
        blocks = shape.groups * count_blocks(shape.rows, tile.rows) * count_blocks(shape.columns, tile.columns) * parts
        each = count_blocks(blocks, processors)
        busy = min(each * tile.threads / _BUSY_THREADS, 1) ** 0.5
        products = each * tile.rows * tile.columns * (shape.depth / parts + _FIXED_DEPTH)
        adding = _ADDING_CYCLES + 2 * parts * result_size * itemsize / (_ADDED_BYTES_PER_CYCLE * processors)
        return products * itemsize / 4 / (_PRODUCTS_PER_CYCLE * tile.speed * busy) + (adding if parts > 1 else 0)

    tiles = [tile for tile in TILES if panel_depth(tile, itemsize, entry_bytes)]
    counts = [least, *(parts for parts in _PART_COUNTS if least < parts <= most)]
    return min(((tile, parts) for tile in tiles for parts in counts), key=cycles)


def panel_depth(tile: Tile, itemsize: int, entry_bytes: int) -> int:
    """How many terms pass through shared memory at a time, or 0 if the tile does not fit."""
    if tile.own_rows * tile.own_columns * itemsize > 256:
        return 0
    slots = tile.rows + tile.columns
    tables = (slots + _LOCATED_TERMS) * entry_bytes + tile.rows * itemsize
    return next((depth for depth in (16, 8) if tables + 2 * depth * (slots + 8) * itemsize <= _SHARED_BYTES), 0)
