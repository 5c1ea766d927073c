"""Finds installed fonts for the characters that Matplotlib's own font lacks, such as Chinese."""

import contextlib
import warnings

from matplotlib import font_manager, rcParams
from matplotlib.figure import Figure
from matplotlib.text import Text

from tropism.utils.errors import TropismWarning


def fonts_for(text: str) -> tuple[list[str], dict[int, str]]:
    """Return the font families that show the text, and a table for `str.translate`.

    The table turns each character that no font has into its code, and one warning names those.
    """
    families = list(rcParams["font.family"])
    lacking = {ord(x) for x in text if not x.isascii()}
    for family in families:
        lacking -= _characters(font_manager.FontProperties(family=[family]))
    for family in _installed() if lacking else ():
        if found := lacking & _characters(font_manager.FontProperties(family=[family])):
            families.append(family)
            lacking -= found
        if not lacking:
            break
    if lacking:
        warnings.warn(
            f"No installed font has the characters {''.join(map(chr, sorted(lacking)[:10]))!r}, so "
            "the picture shows their codes. Install one, such as Noto Sans, or give other names.",
            TropismWarning,
            stacklevel=4,
        )
    return families, {code: f"<{code:X}>" for code in lacking}


def set_fonts(figure: Figure) -> None:
    """Give all the text of a finished figure the fonts that it needs."""
    texts = figure.findobj(Text)
    families, codes = fonts_for("".join(text.get_text() for text in texts))
    for text in texts:
        text.set(fontfamily=families, text=text.get_text().translate(codes))


def _installed() -> list[str]:
    """Return the families. Matplotlib's list is a cache, which lacks fonts that came after it."""
    manager = font_manager.fontManager
    for path in sorted(set(font_manager.findSystemFonts()) - {x.fname for x in manager.ttflist}):
        with contextlib.suppress(OSError, RuntimeError):  # It is damaged, or has only bitmaps.
            manager.addfont(path)
    names = {x.name for x in manager.ttflist}
    # A "last resort" font has a placeholder for every character.
    return sorted(x for x in names if "lastresort" not in x.replace(" ", "").lower())


def _characters(font: font_manager.FontProperties) -> set[int]:
    return set(font_manager.get_font(font_manager.findfont(font)).get_charmap())
