"""The text that a graph carries and never reads."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from stridewise.core.messages import quoted


class Origin(NamedTuple):
    """What an ONNX file said beyond its computation, which saving as ONNX puts back."""

    name: str = ""
    doc_string: str = ""
    graph_doc_string: str = ""
    domain: str = ""
    version: int | None = None
    inputs: tuple[str, ...] = ()
    axes: Mapping[str, list[str | None]] = {}  # For each input and output, the names of its unknown sizes.
    nodes: Mapping[str, str] = {}  # By the name of the first result.
    opset: int = 0

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Origin":
        origin = cls(**fields)
        texts = [*origin[:4], *origin.inputs, *origin.nodes.values()]
        texts += [name or "" for names in origin.axes.values() for name in names]
        has_numbers = isinstance(origin.version, int | None) and isinstance(origin.opset, int)
        if not all(isinstance(text, str) for text in texts) or not has_numbers:
            raise ValueError("the names from its ONNX file are not text, or its versions not numbers")
        return origin._replace(inputs=tuple(origin.inputs))


def checked_metadata(metadata: Any) -> dict[str, str]:
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a dict of strings, but is {quoted(metadata)}")
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(
                f"metadata holds only strings, but has {quoted(key)}: {quoted(value)}; convert it with json.dumps"
            )
    return dict(metadata)
