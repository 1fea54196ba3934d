"""The operators that hold graphs, sequences or optionals. Importing them fills the registry."""

from stridewise.onnx.control import branches, loops, sequences

__all__ = ["branches", "loops", "sequences"]
