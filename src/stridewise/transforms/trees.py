"""Arrays nested in dicts, lists and tuples. None holds no array."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from stridewise.core.messages import quoted
from stridewise.core.values import is_sparse


class Structure(NamedTuple):
    """A tree without its leaves. It can key a cache."""

    kind: type | None  # None for a leaf.
    keys: tuple[Any, ...] = ()
    children: tuple[Structure, ...] = ()

    def build(self, leaves: Iterable[Any]) -> Any:
        """The tree of this structure that holds `leaves`."""
        return self._build(iter(leaves))

    def _build(self, leaves: Iterator[Any]) -> Any:
        if self.kind is None:
            return next(leaves)
        if self.kind is type(None):
            return None
        children = [child._build(leaves) for child in self.children]
        if issubclass(self.kind, Mapping):
            return self.kind(zip(self.keys, children, strict=True))  # type: ignore[call-arg]
        make: Any = getattr(self.kind, "_make", self.kind)  # A named tuple's constructor takes no list.
        return make(children)

    def paths(self, name: str) -> list[str]:
        """How a user would spell each leaf of a tree called `name`."""
        if self.kind is None:
            return [name]
        pairs = zip(self.keys, self.children, strict=True)
        return [path for key, child in pairs for path in child.paths(f"{name}[{key!r}]")]

    def leaves_of(self, tree: Any, op: str, name: str, is_prefix: bool = False) -> list[Any]:
        """What `tree` holds where this structure has its leaves. None stands for itself at every leaf below it.

        In a prefix, so does any other leaf.
        """
        is_nest = isinstance(tree, Mapping | tuple | list)
        if self.kind is None:
            if is_prefix and is_nest:
                raise ValueError(f"{op}: {name} is {_describe(tree)}, but stands for one array")
            return [tree]
        if tree is None or (is_prefix and not is_nest):
            return [tree] * len(self.paths(name))
        if issubclass(self.kind, Mapping):
            if not isinstance(tree, Mapping) or tree.keys() != set(self.keys):
                raise ValueError(
                    f"{op}: {name} must be a dict with keys {quoted(list(self.keys))}, but is {_describe(tree)}"
                )
        elif not isinstance(tree, tuple | list) or len(tree) != len(self.keys):
            expected = "None" if self.kind is type(None) else f"a {self.kind.__name__} of {len(self.keys)}"
            raise ValueError(f"{op}: {name} must be {expected}, but is {_describe(tree)}")
        pairs = zip(self.keys, self.children, strict=True)
        return [leaf for key, child in pairs for leaf in child.leaves_of(tree[key], op, f"{name}[{key!r}]", is_prefix)]


LEAF = Structure(None)


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return structure.build(map(function, leaves))


def _flatten(tree: Any, leaves: list[Any]) -> Structure:
    if isinstance(tree, tuple | list):
        return Structure(type(tree), tuple(range(len(tree))), tuple([_flatten(child, leaves) for child in tree]))
    if type(tree) is dict or (isinstance(tree, dict) and not is_sparse(tree)):  # SciPy's dok_array is a dict.
        kind = OrderedDict if isinstance(tree, OrderedDict) else dict
        return Structure(kind, tuple(tree), tuple([_flatten(child, leaves) for child in tree.values()]))
    if tree is None:
        return Structure(type(None))
    leaves.append(tree)
    return LEAF


def _describe(tree: Any) -> str:
    if isinstance(tree, Mapping):
        return f"a dict with keys {quoted(list(tree))}"
    return f"a {type(tree).__name__}" + (f" of {len(tree)}" if isinstance(tree, tuple | list) else "")
