"""A tree as a picture, with its root on the left, so that long rules and many leaves both fit."""

import dataclasses
import itertools
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import FancyBboxPatch, PathPatch
from matplotlib.path import Path
from matplotlib.textpath import text_to_path

from tropism.explain.conditions import percent
from tropism.metrics.fonts import fonts_for

_FONT, _LINE, _PAD, _GAP, _REACH = 10, 14, 6, 9, 78
"""In points: the text, a line of it, the margin in a box, and the spaces down and across."""
_WIDTH, _LINES = 60, 16
_YES, _NO = "#2b7a4b", "#9a9a9a"
_LEGEND = (
    "Start on the left and follow each answer. Percentages are shares of all traffic.\n"
    "A question's terms are in order of influence; the text rules have them all.\n"
    "Ends that decide alike share a colour."
)


class Node(NamedTuple):
    """A gate, a leaf or a folded subtree, as text."""

    lines: list[str]
    share: float
    branches: Sequence["Node"] = ()
    """The nodes for yes and for no."""
    decision: str | None = None
    """Leaves with the same decision get the same colour."""


@dataclasses.dataclass
class _Box:
    lines: list[str]
    share: float
    level: int
    branches: list["_Box"]
    """Yes, and then no."""
    decision: str | None = None
    y: float = 0.0

    @property
    def width(self) -> float:
        font = FontProperties(size=_FONT)
        sizes = (text_to_path.get_text_width_height_descent(x, font, False) for x in self.lines)
        return 2 * _PAD + max(size[0] for size in sizes)

    @property
    def height(self) -> float:
        return _PAD + _LINE * len(self.lines)

    def __iter__(self) -> Iterator["_Box"]:
        return itertools.chain([self], *self.branches)


def _boxes(node: Node, level: int = 0) -> _Box:
    lines = [piece for line in node.lines for piece in textwrap.wrap(line, _WIDTH)]
    shown = lines if len(lines) <= _LINES else [*lines[: _LINES - 1], "..."]
    shown = [x.replace(" * ", " \N{MULTIPLICATION SIGN} ") for x in shown]
    branches = [_boxes(child, level + 1) for child in node.branches]
    return _Box(shown, node.share, level, branches, node.decision)


def _place(box: _Box, top: float) -> float:
    """Set the middles of a subtree's boxes below `top`, and return where it ends."""
    own = box.height + _GAP
    if not box.branches:
        box.y = top + own / 2
        return top + own
    bottom = _place(box.branches[1], _place(box.branches[0], top))
    box.y = (box.branches[0].y + box.branches[1].y) / 2
    lower = max(top + own / 2 - box.y, 0)
    for inner in box:
        inner.y += lower
    return max(bottom + lower, box.y + own / 2)


def draw(tree: Node) -> Figure:
    root = _boxes(tree)
    families, codes = fonts_for("".join(line for box in root for line in box.lines))
    for box in root:
        box.lines = [line.translate(codes) for line in box.lines]
    with rc_context({"font.family": families}):
        return _figure(root)


def _figure(root: _Box) -> Figure:
    height, levels = _place(root, 0), range(max(box.level for box in root) + 1)
    widths = [max(box.width for box in root if box.level == level) for level in levels]
    left = list(itertools.accumulate((width + _REACH for width in widths), initial=0.0))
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
            bend, level = end - _REACH + 12, end - _REACH + 24
            points = [
                (start, box.y),
                (bend, box.y),
                (bend - 8, child.y),
                (level, child.y),
                (end, child.y),
            ]
            curve = Path(points, [Path.MOVETO, *[Path.CURVE4] * 3, Path.LINETO])
            thickness = 0.8 + 5 * child.share
            axes.add_patch(PathPatch(curve, fill=False, color=color, linewidth=thickness))
            label = f"{word} {percent(child.share)}" if root.share else word
            axes.text(end - 4, child.y - thickness / 2 - 3, label, size=_FONT - 1, ha="right")
    if root.branches:
        axes.text(0, height + _LINE / 2, _LEGEND, size=_FONT - 2, color="#555555", va="top")
    return figure
