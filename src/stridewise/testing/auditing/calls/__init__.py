"""For each dialect function, a recipe that draws valid calls whose results its framework settles."""

import difflib
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from stridewise import dialects
from stridewise.core.messages import quoted
from stridewise.testing.auditing.calls import chainer, layers, nd4j, systemds, tensorflow, torch
from stridewise.testing.auditing.calls.parts import Recipe

RECIPES: dict[str, Recipe] = {
    f"{module.__name__.rpartition('.')[2]}.{name}": recipe
    for module in (torch, tensorflow, chainer, systemds, nd4j)
    for name, recipe in module.RECIPES.items()
} | layers.RECIPES


class Target(NamedTuple):
    """What an audit compares with. `path` is the reference's name below `stridewise.dialects`."""

    path: str
    reference: Callable[..., Any]
    recipe: Recipe


def find_target(like: str) -> Target:
    if not isinstance(like, str):
        raise TypeError(
            f"audit: like must be a dialect function's name, such as 'torch.max_pool2d', but got {quoted(like)}"
        )
    if like not in RECIPES:
        close = [name for name in RECIPES if like in name][:4] or difflib.get_close_matches(like, RECIPES)
        hint = f"did you mean {' or '.join(map(repr, close))}?" if close else "write it as in 'torch.max_pool2d'"
        raise ValueError(f"audit: like={quoted(like)} is no dialect function; {hint}")
    path = "nd4j.execute" if like.startswith("nd4j.") else like
    return Target(path, operator.attrgetter(path)(dialects), RECIPES[like])
