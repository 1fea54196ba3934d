"""The public graph, which adds training and storage to building and running."""

from stridewise.core.backend import Array
from stridewise.graph.base import BaseGraph
from stridewise.graph.files import FilePath
from stridewise.graph.storage import describe, load_graph, rebuild, save_graph


class Graph(BaseGraph):
    """Named nodes that can be run, differentiated, trained and saved."""

    def save(self, path: FilePath) -> None:
        """Write the structure and the arrays to one safetensors file. A failed write leaves the old file whole."""
        save_graph(self, path)

    def copy(self) -> "Graph":
        """An independent graph with the same names, structure and values."""
        tensors: dict[str, Array] = {}
        twin = Graph()
        rebuild(twin, describe(self, tensors), tensors)  # Stored arrays never change, so the two can share them.
        return twin

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> "Graph":
        return self.copy()


def load(path: FilePath) -> Graph:
    """The graph in a file from `Graph.save` or in a checkpoint. Loading runs no code from the file."""
    graph = Graph()
    load_graph(graph, path)
    return graph
