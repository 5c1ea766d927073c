"""The characters here are private ones, so that the machine's own fonts do not matter."""

import warnings

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from matplotlib.figure import Figure

import tropism
from tests.support import TWO, UNIT
from tropism.metrics.fonts import set_fonts

NAME = "\U000f7a01\U000f7a02"


@pytest.fixture(scope="module")
def rules():
    agent = tropism.Agent(tropism.PPO(network=tropism.SoftTree(depth=1)), UNIT, TWO)
    with warnings.catch_warnings(action="ignore", category=tropism.TropismWarning):
        return agent.rules({"observation": NAME})


def test_one_warning_names_the_characters_that_no_font_has(rules, tmp_path):
    with pytest.warns(tropism.TropismWarning, match="No installed font") as caught:
        rules.draw(tmp_path / "tree.svg")
    assert len(caught) == 1
    assert "F7A01" in (tmp_path / "tree.svg").read_text()


def test_a_font_that_was_installed_since_matplotlib_looked_is_used(rules, tmp_path, monkeypatch):
    pen, builder, glyphs = TTGlyphPen(None), FontBuilder(1000), [".notdef", "sign"]
    pen.moveTo((0, 0))
    pen.lineTo((500, 700))
    pen.lineTo((900, 0))
    pen.closePath()
    builder.setupGlyphOrder(glyphs)
    builder.setupCharacterMap(dict.fromkeys(map(ord, NAME), "sign"))
    builder.setupGlyf(dict.fromkeys(glyphs, pen.glyph()))
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Rare", "styleName": "Regular", "psName": "Rare"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(tmp_path / "rare.ttf")
    monkeypatch.setattr(font_manager.fontManager, "ttflist", [*font_manager.fontManager.ttflist])
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [str(tmp_path / "rare.ttf")])
    rules.draw(tmp_path / "tree.svg")  # Any warning would fail the test.
    assert "#Rare-" in (tmp_path / "tree.svg").read_text()
    title = (figure := Figure()).suptitle(NAME)
    set_fonts(figure)
    assert (title.get_text(), title.get_fontfamily()[-1]) == (NAME, "Rare")
