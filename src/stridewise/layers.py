"""Layers: functions that make and initialise their variables in the graph of their input."""

from stridewise.train.layers import (
    batch_norm,
    conv,
    conv_transpose,
    dense,
    dropout,
    embedding,
    gru,
    layer_norm,
    lstm,
    rnn,
)

__all__ = ["batch_norm", "conv", "conv_transpose", "dense", "dropout", "embedding", "gru", "layer_norm", "lstm", "rnn"]
