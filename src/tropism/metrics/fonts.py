"""Finds installed fonts for the characters that Matplotlib's own font lacks, such as Chinese."""

import contextlib

from matplotlib import font_manager, rcParams
from matplotlib.figure import Figure
from matplotlib.text import Text

from tropism.utils.errors import warn


def fonts_for(text: str) -> tuple[list[str], dict[int, str]]:
    """Return the font families needed to render the text, and a table for `str.translate`.

    The table replaces each character that no font has by its code, and one warning lists those.
    """
    families = list(rcParams["font.family"])
    missing = {ord(x) for x in text if not x.isascii()}
    for family in families:
        missing -= _characters(font_manager.FontProperties(family=[family]))
    for family in _installed_families() if missing else ():
        if covered := missing & _characters(font_manager.FontProperties(family=[family])):
            families.append(family)
            missing -= covered
        if not missing:
            break
    if missing:
        warn(
            f"No installed font has the characters {''.join(map(chr, sorted(missing)[:10]))!r}, so "
            "the picture shows their codes. Install one, such as Noto Sans, or give other names.",
            stacklevel=4,
        )
    return families, {code: f"<{code:X}>" for code in missing}


def set_fonts(figure: Figure) -> None:
    """Give all the text of a finished figure the fonts that it needs."""
    texts = figure.findobj(Text)
    families, codes = fonts_for("".join(text.get_text() for text in texts))
    for text in texts:
        text.set(fontfamily=families, text=text.get_text().translate(codes))


def _installed_families() -> list[str]:
    """Return the installed font families, including any that Matplotlib's cache lacks."""
    manager = font_manager.fontManager
    for path in sorted(set(font_manager.findSystemFonts()) - {x.fname for x in manager.ttflist}):
        with contextlib.suppress(OSError, RuntimeError):  # It is damaged, or has only bitmaps.
            manager.addfont(path)
    names = {x.name for x in manager.ttflist}
    # A "last resort" font has a placeholder for every character.
    return sorted(x for x in names if "lastresort" not in x.replace(" ", "").lower())


def _characters(font: font_manager.FontProperties) -> set[int]:
    return set(font_manager.get_font(font_manager.findfont(font)).get_charmap())
