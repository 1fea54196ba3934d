"""Callbacks for `Graph.fit`, and the objects that they receive."""

from stridewise.train.callbacks import Checkpoint, EarlyStopping
from stridewise.train.history import History
from stridewise.train.training import Callback, Training

__all__ = ["Callback", "Checkpoint", "EarlyStopping", "History", "Training"]
