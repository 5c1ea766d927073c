"""Draws a tree with its root on the left, so that long rules and many leaves both fit."""

import dataclasses
import itertools
import textwrap
from collections.abc import Iterator, Sequence

from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import FancyBboxPatch, PathPatch
from matplotlib.path import Path
from matplotlib.textpath import text_to_path

from tropism.explain.conditions import format_percent
from tropism.metrics.fonts import fonts_for

_FONT, _LINE, _PAD, _GAP, _COLUMN_GAP = 10, 14, 6, 9, 78
"""In points: font size, line height, padding in a box, and vertical and horizontal gaps."""
_MAX_CHARS, _MAX_LINES = 60, 16
_YES, _NO = "#2b7a4b", "#9a9a9a"
_LEGEND = (
    "Start on the left and follow each answer. Percentages are shares of all traffic.\n"
    "A question's terms are in order of influence; the text rules have them all.\n"
    "Ends that decide alike share a colour."
)


@dataclasses.dataclass
class Node:
    """A gate, a leaf or a collapsed subtree, drawn as a box of text."""

    lines: list[str]
    share: float
    branches: Sequence["Node"] = ()
    """The nodes for yes and for no."""
    decision: str | None = None
    """Leaves with the same decision get the same colour."""
    level: int = 0
    y: float = 0.0
    """The vertical centre of the box. `draw` sets `level` and `y`."""

    @property
    def width(self) -> float:
        font = FontProperties(size=_FONT)
        sizes = (text_to_path.get_text_width_height_descent(x, font, False) for x in self.lines)
        return 2 * _PAD + max(size[0] for size in sizes)

    @property
    def height(self) -> float:
        return _PAD + _LINE * len(self.lines)

    def __iter__(self) -> Iterator["Node"]:
        return itertools.chain([self], *self.branches)


def _wrap_text(node: Node, level: int = 0) -> Node:
    """Copy a subtree, with its text wrapped to fit and its levels numbered."""
    lines = [piece for line in node.lines for piece in textwrap.wrap(line, _MAX_CHARS)]
    lines = lines if len(lines) <= _MAX_LINES else [*lines[: _MAX_LINES - 1], "..."]
    lines = [x.replace(" * ", " \N{MULTIPLICATION SIGN} ") for x in lines]
    branches = [_wrap_text(child, level + 1) for child in node.branches]
    return Node(lines, node.share, branches, node.decision, level)


def _place(box: Node, top: float) -> float:
    """Set `y` for a subtree's boxes, starting from `top`, and return the subtree's bottom edge."""
    height = box.height + _GAP
    if not box.branches:
        box.y = top + height / 2
        return top + height
    bottom = _place(box.branches[1], _place(box.branches[0], top))
    box.y = (box.branches[0].y + box.branches[1].y) / 2
    shift = max(top + height / 2 - box.y, 0)
    for inner in box:
        inner.y += shift
    return max(bottom + shift, box.y + height / 2)


def draw(tree: Node) -> Figure:
    root = _wrap_text(tree)
    families, codes = fonts_for("".join(line for box in root for line in box.lines))
    for box in root:
        box.lines = [line.translate(codes) for line in box.lines]
    with rc_context({"font.family": families}):
        return _figure(root)


def _figure(root: Node) -> Figure:
    height, levels = _place(root, 0), range(max(box.level for box in root) + 1)
    widths = [max(box.width for box in root if box.level == level) for level in levels]
    left = list(itertools.accumulate((width + _COLUMN_GAP for width in widths), initial=0.0))
    figure = Figure(figsize=(left[-1] / 72, height / 72))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, left[-1]), ylim=(height, 0))
    axes.set_axis_off()
    palette = colormaps["Pastel1"].colors[:8]  # type: ignore[attr-defined]
    decisions = sorted({box.decision for box in root if box.decision})
    colors = dict(zip(decisions, palette, strict=False)) if len(decisions) <= len(palette) else {}

    for box in root:
        x, top = left[box.level], box.y - box.height / 2
        fill = colors.get(box.decision, "#fdf0cf") if box.decision else "white"
        frame = FancyBboxPatch((x, top), box.width, box.height, "round,pad=0,rounding_size=4")
        frame.set(facecolor=fill, edgecolor="#444444", zorder=2, clip_on=False)
        axes.add_patch(frame)
        for i, line in enumerate(box.lines):
            y = top + _PAD / 2 + (i + 0.75) * _LINE
            axes.text(x + _PAD, y, line, size=_FONT, parse_math=False)
        for child, word, color in zip(box.branches, ("yes", "no"), (_YES, _NO), strict=False):
            start, end = x + box.width, left[child.level]
            bend, level = end - _COLUMN_GAP + 12, end - _COLUMN_GAP + 24
            xs, ys = (start, bend, bend - 8, level, end), (box.y, box.y, child.y, child.y, child.y)
            points = list(zip(xs, ys, strict=True))
            curve = Path(points, [Path.MOVETO, *[Path.CURVE4] * 3, Path.LINETO])
            thickness = 0.8 + 5 * child.share
            axes.add_patch(PathPatch(curve, fill=False, color=color, linewidth=thickness))
            label = f"{word} {format_percent(child.share)}" if root.share else word
            axes.text(end - 4, child.y - thickness / 2 - 3, label, size=_FONT - 1, ha="right")
    if root.branches:
        axes.text(0, height + _LINE / 2, _LEGEND, size=_FONT - 2, color="#555555", va="top")
    return figure
