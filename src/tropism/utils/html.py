"""The HTML that notebooks show. All text is escaped here, and nowhere else."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

_MAX_ROWS = 100

# The classes stop MathJax, which would take the text between two dollar signs for a formula.
_TEMPLATE = """\
<div class="tex2jax_ignore mathjax_ignore">
{% if share is not none %}
<progress max="1" value="{{ share }}"></progress>
{% endif %}
{% if rows %}
<table>
{% if header %}
<thead><tr>{% for x in header %}<th style="{{ style }}">{{ x }}</th>{% endfor %}</tr></thead>
{% endif %}
<tbody>
{% for row in rows %}
<tr>{% for x in row %}<td style="{{ style }}">{{ x }}</td>{% endfor %}</tr>
{% endfor %}
</tbody>
</table>
{% endif %}
{% for note in notes %}
<{{ tag }} style="{{ style }}">{{ note }}</{{ tag }}>
{% endfor %}
</div>"""


@functools.cache
def _template() -> Any:
    import jinja2

    return jinja2.Template(_TEMPLATE, autoescape=True, trim_blocks=True)


def _render(**values: Any) -> str:
    page = _template().render(style="text-align: left; white-space: pre-wrap", **values)
    return page.encode(errors="replace").decode()


def html_table(
    header: Sequence[object], rows: Iterable[Sequence[object]], notes: Iterable[object] = ()
) -> str:
    """Return a table with a paragraph for each note. Floats get six significant digits."""
    cells = [[f"{x:.6g}" if isinstance(x, float) else x for x in row] for row in rows]
    if len(cells) > _MAX_ROWS:
        notes = [f"These are the first {_MAX_ROWS} of {len(cells):,} rows.", *notes]
    return _render(share=None, header=header, rows=cells[:_MAX_ROWS], notes=notes, tag="p")


def html_progress(share: float, text: str) -> str:
    """Return a progress bar that is filled to this share, with the text beside it."""
    return _render(share=round(share, 4), notes=[text], tag="span")
