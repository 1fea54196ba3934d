"""Show what each framework makes of a window, and how each spells it.

Give one number for all axes, or one for each, as in 224,224 or 3x5.

examples:
  stridewise explain --size 8 --kernel 3 --stride 2 --padding same
  stridewise explain --op max_pool --size 7x10 --kernel 3 --stride 2 --draw pool.svg
"""

import argparse
from collections.abc import Iterator, Mapping
from typing import Any

from stridewise.cli import strips
from stridewise.cli.comparison import Outcome, attempt, cells_past_end, equivalent
from stridewise.cli.options import check_target, entries, integers
from stridewise.cli.pictures import SUFFIXES
from stridewise.cli.spellings import FRAMEWORKS, OPS, Request
from stridewise.cli.terminal import print_json, terminal_width, wrapped
from stridewise.cli.window_picture import draw_windows
from stridewise.core import arguments
from stridewise.core.window import PADDING_WORDS, Axis, Window

LARGEST_KERNEL = 2**16
DRAWING_WIDTH = 100


def configure(parser: argparse.ArgumentParser) -> None:
    per_axis: dict[str, Any] = {"type": integers, "nargs": "+", "metavar": "N"}
    parser.add_argument("-i", "--size", required=True, help="the input's spatial shape", **per_axis)
    parser.add_argument("-k", "--kernel", required=True, help="the window's taps", **per_axis)
    parser.add_argument("-s", "--stride", help="by default 1, or for a pool its kernel", **per_axis)
    parser.add_argument("-d", "--dilation", default=[(1,)], help="by default 1", **per_axis)
    parser.add_argument(
        "-p",
        "--padding",
        nargs="+",
        default=["0"],
        metavar="P",
        help=f"cells on both ends, or BEFORE:AFTER, or one of {', '.join(PADDING_WORDS)}; by default 0",
    )
    parser.add_argument("--ceil-mode", action="store_true", help="round a pool's output size up")
    parser.add_argument("--op", choices=OPS, help="by default conv, or with --ceil-mode max_pool")
    parser.add_argument("--draw", metavar="FILE", help="draw the windows in a .svg, .png or .pdf file")


def execute(options: argparse.Namespace) -> int:
    request, axes = _parse(options)
    given = {name: attempt(write, request) for name, write in FRAMEWORKS.items()}
    same = {name: equivalent(write, request, axes) for name, write in FRAMEWORKS.items()}
    if options.draw is not None:
        check_target(options.draw, suffixes=SUFFIXES)
        draw_windows(_title(request), axes).save(options.draw)
    if options.json:
        frameworks = {
            name.lower(): {
                "same_arguments": _as_json(request.op, given[name], axes),
                "same_windows": _as_json(request.op, same[name], axes),
            }
            for name in FRAMEWORKS
        }
        window = {name: getattr(request, name) for name in ("op", "size", "kernel", "stride", "dilation")}
        print_json(window | {"ceil_mode": options.ceil_mode} | _geometry(axes) | {"frameworks": frameworks})
        return 0
    print(wrapped(_title(request)))
    print("\n" + wrapped("Given these same arguments:"))
    print(*_side_by_side(given, axes), sep="\n")
    print("\n" + wrapped("To get stridewise's windows at this size:"))
    for name, outcome in same.items():
        print(wrapped(_advice(request.op, outcome), _label(name)))
    if options.draw is None:
        print("", *strips.as_text(axes, terminal_width() or DRAWING_WIDTH), sep="\n")
    else:
        print("\n" + wrapped(f"Wrote {options.draw}."))
    return 0


def _parse(options: argparse.Namespace) -> tuple[Request, tuple[Axis, ...]]:
    op = options.op or ("max_pool" if options.ceil_mode else "conv")
    if op == "conv" and options.ceil_mode:
        raise ValueError("--ceil-mode is for pools; use --op max_pool or --op avg_pool")
    lists: dict[str, Any] = {name: sum(getattr(options, name) or [], ()) for name in ("size", "kernel", "dilation")}
    lists["stride"] = sum(options.stride, ()) if options.stride else (1,) if op == "conv" else lists["kernel"]
    lists["padding"] = _padding(",".join(options.padding))
    rank = max(len(values) for name, values in lists.items() if name != "padding")
    if rank > arguments.MAX_RANK:
        raise ValueError(f"the window has {rank} axes, but the limit is {arguments.MAX_RANK}")
    for name, values in lists.items():
        if not isinstance(values, str):
            if len(values) not in (1, rank):
                pair = "; a pair for one axis is written BEFORE:AFTER" if name == "padding" else ""
                raise ValueError(f"--{name} has {len(values)} entries, but the window is {rank}-D{pair}")
            lists[name] = values * (rank // len(values))
    size = arguments.per_axis(op, "size", lists.pop("size"), rank)
    window = Window.parse(op, rank, ceil_mode=options.ceil_mode, **lists)
    if max(window.kernel) > LARGEST_KERNEL:
        raise ValueError(f"--kernel is {max(window.kernel)}, but the limit here is {LARGEST_KERNEL}")
    try:
        window.output(size, op)
    except ValueError as error:
        raise ValueError(str(error).partition("; ")[0]) from None  # The advice there is about arrays.
    return Request(op, size, ceil_mode=options.ceil_mode or None, **lists), window.resolve(size)


def _padding(text: str) -> str | tuple[tuple[int, ...], ...]:
    word = text.lower().replace("-", "_").removesuffix("_upper")
    if word in PADDING_WORDS:
        return word
    pairs = [entry.split(":") if ":" in entry else [entry] * 2 for entry in entries(text)]
    if not all(len(pair) == 2 and all(map(str.isdecimal, pair)) for pair in pairs):
        raise ValueError(
            f"--padding is {text!r}, but takes cells, as in 1 or 1,2 or 0:1,0:1, or one of {', '.join(PADDING_WORDS)}"
        )
    return tuple(tuple(map(int, pair)) for pair in pairs)


def _title(request: Request) -> str:
    parts = [f"{name} {_crossed(getattr(request, name))}" for name in ("size", "kernel", "stride", "dilation")]
    padding = request.padding if isinstance(request.padding, str) else " ".join(map(str, request.padding))
    return f"{request.op}: {', '.join(parts)}, padding {padding}" + (", ceil mode" if request.ceil_mode else "")


def _crossed(values: Any) -> str:
    return "x".join(map(str, values))


def _label(framework: str) -> str:
    return f"  {framework:{max(map(len, FRAMEWORKS))}}  "


def _side_by_side(outcomes: Mapping[str, Outcome], axes: tuple[Axis, ...]) -> Iterator[str]:
    sizes = {name: _crossed(axis.out for axis in outcome.axes) for name, outcome in outcomes.items()}
    width = max(len("output"), *map(len, sizes.values()))
    yield wrapped("padding (before, after)", f"{_label('')}{'output':{width}}  ")
    for name, outcome in outcomes.items():
        if outcome.refusal:
            yield wrapped(f"refused: {outcome.refusal}", _label(name))
            continue
        pads = " ".join(str((axis.before, axis.after)) for axis in outcome.axes)
        yield wrapped(pads + _difference(outcome, axes), f"{_label(name)}{sizes[name]:{width}}  ")


def _difference(outcome: Outcome, axes: tuple[Axis, ...]) -> str:
    if outcome.matches(axes):
        return ""
    if any(min(axis.before, axis.after) < 0 for axis in outcome.axes):
        return "  differs: negative padding skips cells"
    more = any(theirs.out > ours.out for theirs, ours in zip(outcome.axes, axes, strict=True))
    return "  differs: it keeps a last window that overhangs" if more else "  differs"


def _advice(op: str, outcome: Outcome) -> str:
    if outcome.refusal:
        return f"cannot: {outcome.refusal}"
    text = outcome.call
    if outcome.pad_first:
        pads = " ".join(map(str, outcome.pad_first))
        text = f"no argument says this, so pad by {pads} with {'-inf' if op == 'max_pool' else '0'}, then {text}"
    return text + (", but padding counts in its average" if _dilutes(op, outcome) else "")


def _dilutes(op: str, outcome: Outcome) -> bool:
    reaches_out = any(axis.before or cells_past_end(axis) for axis in outcome.axes)
    return op == "avg_pool" and outcome.counts_padding and reaches_out


def _geometry(axes: tuple[Axis, ...]) -> dict[str, Any]:
    return {"output": [axis.out for axis in axes], "padding": [[axis.before, axis.after] for axis in axes]}


def _as_json(op: str, outcome: Outcome, axes: tuple[Axis, ...]) -> dict[str, Any]:
    if outcome.refusal:
        return {"refused": outcome.refusal}
    facts = {"call": outcome.call, **_geometry(outcome.axes), "matches": outcome.matches(axes)}
    facts["padding_counts_in_average"] = _dilutes(op, outcome)
    return facts | ({"pad_first": outcome.pad_first} if outcome.pad_first else {})
