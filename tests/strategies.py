"""Hypothesis strategies for windows and images."""

from typing import NamedTuple

from hypothesis import strategies as st

import reference
from harness import Floats

# Round the widths of the vectors: 4, 8 and 16 lanes.
CHANNELS = (1, 2, 3, 5, 8, 9, 16, 17, 33)
PADDING_WORDS = ("valid", "same", "same_lower", "full", "causal")
LONGEST_AXIS = {1: 40, 2: 11, 3: 5, 4: 3}


class Images(NamedTuple):
    """A batch size, a spatial shape and a layout."""

    batch: int
    size: tuple
    channels_last: bool

    def shape(self, channels, size=None):
        size = size or self.size
        return (self.batch, *size, channels) if self.channels_last else (self.batch, channels, *size)

    def floats(self, channels, size=None):
        return Floats(self.shape(channels, size))


class Sliding(NamedTuple):
    """Images with a window that fits them. `options` are the window's keyword arguments."""

    images: Images
    kernel: tuple
    out: tuple
    options: dict


def per_axis(rank, least, most):
    return st.tuples(*[st.integers(least, most)] * rank)


def channel_counts(rank):
    return st.sampled_from(CHANNELS if rank < 3 else CHANNELS[:6])


@st.composite
def images(draw, batch):
    rank = draw(st.sampled_from([1, 2, 2, 3, 4]))
    return Images(batch, draw(per_axis(rank, 1, LONGEST_AXIS[rank])), draw(st.booleans()))


@st.composite
def slidings(draw, batch, pool=False):
    given = draw(images(batch))
    rank = len(given.size)
    most = {1: 5, 2: 4, 3: 3, 4: 2}[rank]
    kernel = draw(per_axis(rank, 1, most) | st.just((min(most, 3),) * rank))
    steps = st.just(1) | st.integers(1, most) | per_axis(rank, 1, most)
    cells = st.integers(0, most - 1)
    entries = st.tuples(*[cells | st.tuples(cells, cells)] * rank)
    window = {
        "stride": draw(steps | st.none() if pool else steps),
        "padding": draw(cells | entries | st.sampled_from(PADDING_WORDS)),
        "dilation": draw(st.just(1) | per_axis(rank, 1, min(most, 3))),
    }
    if pool and window["padding"] not in PADDING_WORDS[1:]:
        window["ceil_mode"] = draw(st.booleans())
    size = given.size
    while 0 in (out := reference.output_size(size, kernel, **window)):
        size = tuple(n + (count == 0) for n, count in zip(size, out, strict=True))
    return Sliding(given._replace(size=size), kernel, out, window | {"channels_last": given.channels_last})
