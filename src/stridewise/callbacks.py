"""What `Graph.fit` can call as it goes."""

from stridewise.train.callbacks import Checkpoint, EarlyStopping
from stridewise.train.training import Callback

__all__ = ["Callback", "Checkpoint", "EarlyStopping"]
