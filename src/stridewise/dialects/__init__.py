"""Other frameworks' functions, with their arguments and their answers, on NumPy arrays and on nodes.

A dialect only translates: it turns arguments into a `Window`, calls a core op, and adapts layouts with views.
None of them imports its framework.
"""

from stridewise.dialects import chainer, nd4j, systemds, tensorflow, torch, torchvision
from stridewise.dialects.weights import convert_weights

__all__ = ["chainer", "convert_weights", "nd4j", "systemds", "tensorflow", "torch", "torchvision"]
