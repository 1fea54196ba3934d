"""What `Graph.fit` can call as it goes, and what those calls are given."""

from stridewise.train.callbacks import Checkpoint, EarlyStopping
from stridewise.train.history import History
from stridewise.train.training import Callback, Training

__all__ = ["Callback", "Checkpoint", "EarlyStopping", "History", "Training"]
