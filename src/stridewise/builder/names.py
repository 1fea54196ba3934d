"""Unique names and scopes for the nodes of one graph."""

import difflib
import itertools
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from stridewise.builder.nodes import GraphNode
from stridewise.core.messages import MAX_QUOTED, quoted

MAX_SEARCHED = 5000


class UnknownName(KeyError, ValueError):
    """A failed lookup to `graph[name]`, and a bad argument to the methods that take names."""

    __str__ = ValueError.__str__  # KeyError's would put the message in quotes.


class Names:
    """Any non-empty string is a name. An automatic name gives way to a node that asks for it."""

    def __init__(self) -> None:
        self.nodes: dict[str, GraphNode] = {}
        self.prefix = ""
        self._next_suffix: dict[str, int] = {}
        self._first_free: dict[str, int] = {}  # For a layer's stem, the number below which all are taken,
        self._blockers: dict[str, tuple[str, int]] = {}  # and the names that take them.

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        outer, self.prefix = self.prefix, f"{self.prefix}{checked_name(name)}/"
        try:
            yield
        finally:
            self.prefix = outer

    def give(self, node: GraphNode, name: str) -> None:
        self.give_in_full(node, self.prefix + checked_name(name))

    def free_name(self, stem: str, marks: Sequence[str]) -> str:
        """The first of `stem`, `stem_1` and so on that is free in the current scope, with each of `marks` after it."""
        key = self.prefix + stem
        while True:
            number = self._first_free.get(key, 0)
            name = f"{stem}_{number}" if number else stem
            holders = (self.nodes.get(self.prefix + name + mark) for mark in marks)
            if not (taken := [holder.name for holder in holders if holder is not None and holder.is_named]):
                return name
            self._blockers[taken[0]], self._first_free[key] = (key, number), number + 1

    def remove(self, node: GraphNode) -> None:
        del self.nodes[node.name]
        if node.name in self._blockers:
            key, number = self._blockers.pop(node.name)
            self._first_free[key] = min(self._first_free[key], number)

    def give_in_full(self, node: GraphNode, name: str) -> None:
        holder = self.nodes.get(name, node)
        if holder is not node:
            if holder.is_named:
                raise ValueError(
                    f"the name {quoted(name)} already belongs to {holder!r}; "
                    "choose another, or build inside `with graph.scope(...)`"
                )
            self._set(holder, self._unused(name), is_named=False)
        self._set(node, name, is_named=True)

    def give_automatic(self, node: GraphNode, stem: str) -> None:
        self._set(node, self._unused(self.prefix + stem), is_named=False)

    def give_to_results(self, results: Sequence[GraphNode], stem: str) -> None:
        self.give_automatic(results[0], stem)
        for node in results[1:]:
            self._set(node, self._unused(f"{results[0].name}:{node.index}"), is_named=False)

    def _unused(self, stem: str) -> str:
        name, suffix = stem, self._next_suffix.get(stem, 1)
        while name in self.nodes:
            name, suffix = f"{stem}_{suffix}", suffix + 1
        self._next_suffix[stem] = suffix
        return name

    def _set(self, node: GraphNode, name: str, is_named: bool) -> None:
        if node._name:
            self.remove(node)
        node._name, node.is_named = name, is_named
        self.nodes[name] = node


def checked_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a name must be a string, but got a {type(name).__name__}; the name is the first argument")
    if not name:
        raise ValueError("a name cannot be empty")
    return str(name)


def suggestion(name: str, names: Collection[str]) -> str:
    if len(name) > MAX_QUOTED:  # It was not typed, and comparing takes quadratic time.
        return ""
    searched = list(itertools.islice(names, MAX_SEARCHED))
    close = [other for other in searched if other.endswith(f"/{name}")] or difflib.get_close_matches(name, searched, 1)
    return f"did you mean {quoted(close[0])}? " if close else ""
