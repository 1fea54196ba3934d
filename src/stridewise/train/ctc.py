"""The loss of connectionist temporal classification (Graves et al., 2006), as a scan over the frames."""

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.dtypes import FLOAT64, INT64, accumulator, float_result
from stridewise.core.node import Value
from stridewise.core.values import as_value
from stridewise.ops.array.casts import cast, widened
from stridewise.ops.array.creation import positions
from stridewise.ops.math.log_space import LogProbabilities
from stridewise.ops.nn.losses import CtcStates, Reduction, reduced_loss
from stridewise.transforms.control import scan


def ctc_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    logit_lengths: ArrayLike,
    label_lengths: ArrayLike,
    *,
    blank: int = 0,
    weights: ArrayLike | None = None,
    reduction: Reduction = "mean_by_nonzero_weight_count",
) -> Value:
    """Compute the connectionist temporal classification (CTC) loss, by default as a mean over the batch.

    `logits` has the shape (N, frames, classes), and `labels` (N, longest label). Frames and labels past each
    sample's length are not read. A negative `blank` counts from the last class. A sample with too few frames for
    its labels has an infinite loss; give it a weight of 0 to leave it out.
    """
    name = "ctc_loss"
    scores, truth = as_value(name, "logits", logits), as_value(name, "labels", labels)
    frames, counts = as_value(name, "logit_lengths", logit_lengths), as_value(name, "label_lengths", label_lengths)
    states = CtcStates(arguments.integer(name, "blank", blank, least=-(2**31)))(scores, truth, frames, counts)
    is_read = positions(scores.shape[1], states) < cast(frames, INT64)[:, None]
    logs = LogProbabilities(2)(np.where(is_read[..., None], widened(scores), 0))
    # The sums reach thousands, where float32 would round the gradient too coarsely.
    emitted = cast(np.take_along_axis(logs, states[:, None], 2), FLOAT64)
    places, last = positions(states.shape[1], states), 2 * cast(counts, INT64)[:, None]
    # A path may skip the blank between two labels that differ.
    can_skip = states != np.pad(states, ((0, 0), (2, 0)), "edge")[:, :-2]

    def advance(paths: Value, frame: tuple[Value, Value]) -> tuple[Value, None]:
        earlier = np.pad(paths, ((0, 0), (2, 0)), constant_values=-np.inf)
        arriving = np.logaddexp(earlier[:, 1:-1], np.where(can_skip, earlier[:, :-2], -np.inf))
        return np.where(frame[1][:, None], np.logaddexp(paths, arriving) + frame[0], paths), None

    start = np.where(places == 0, np.zeros_like(states, FLOAT64), -np.inf)
    paths, _ = scan(advance, start, (np.moveaxis(emitted, 1, 0), is_read.T))
    on_blank, on_label = (np.take_along_axis(paths, np.maximum(last - back, 0), 1) for back in (0, 1))
    total = np.logaddexp(on_blank, np.where(last > 0, on_label, -np.inf))[:, 0]
    dtype = float_result(scores.dtype)
    return reduced_loss(name, cast(0 - total, accumulator(dtype)), weights, reduction, dtype)
