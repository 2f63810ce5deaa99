"""Results that display as HTML in a notebook and as text elsewhere, and the tables in them.

Pages take their text colour from the notebook and use translucent backgrounds, so one style serves light and dark
themes. They also read without any style, which is how GitHub shows them.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from hfcollate.explore.spelling import visible

STYLE = """
.hfc{font-size:13px;line-height:1.45;text-align:left}
.hfc p{margin:.9em 0 .3em}
.hfc small{opacity:.75;font-size:12px}
.hfc table{border-collapse:collapse;margin:0;table-layout:auto;font-size:inherit;color:inherit}
.hfc table tr,.hfc table tbody tr:nth-child(odd){background:none}
.hfc table th,.hfc table td{padding:.15em .7em;text-align:right;border:0;font-variant-numeric:tabular-nums}
.hfc table thead th{border-bottom:1px solid #8888}
.hfc table [align=left]{text-align:left}
.hfc table .bar{color:#3b82d6;white-space:nowrap;font-family:monospace;letter-spacing:-.06em}
"""


class Displayed:
    """Subclasses give `body` and `text`."""

    style = STYLE

    def body(self) -> str:
        raise NotImplementedError

    def text(self, color: bool = False) -> str:
        raise NotImplementedError

    def html(self) -> str:
        """A fragment with its own style. It has no script and loads nothing."""
        return f'<div class="hfc"><style>{self.style}</style>{self.body()}</div>'

    def _repr_html_(self) -> str:
        return self.html()

    def __repr__(self) -> str:
        terminal = getattr(sys.stdout, "isatty", bool)() and os.environ.get("TERM") != "dumb"
        return self.text(color=terminal and not os.environ.get("NO_COLOR"))


@dataclass(frozen=True)
class Table:
    """`kinds` has a letter for each column: l for words, r for numbers, b for the bars of a plot."""

    title: str
    header: Sequence[str]
    kinds: str
    rows: Sequence[Sequence[str]]

    def html(self) -> str:
        attributes = {"l": ' align="left"', "r": "", "b": ' align="left" class="bar"'}

        def line(cells: Sequence[str], tag: str) -> str:
            pairs = zip(cells, self.kinds, strict=True)
            drawn = (f"<{tag}{attributes[kind]}>{escape(printable(cell))}</{tag}>" for cell, kind in pairs)
            return f"<tr>{''.join(drawn)}</tr>"

        head, body = line(self.header, "th"), "".join(line(row, "td") for row in self.rows)
        return f"<p><b>{escape(self.title)}</b></p><table><thead>{head}</thead><tbody>{body}</tbody></table>"

    def text(self) -> str:
        lines = [list(map(printable, line)) for line in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        formats = [f"{'>' if kind == 'r' else '<'}{width}" for kind, width in zip(self.kinds, widths, strict=True)]
        return "\n".join([self.title, *("  " + "  ".join(map(format, line, formats)).rstrip() for line in lines)])


def printable(words: object) -> str:
    """For names and error messages that come from outside: one line, which can't steer a terminal."""
    return visible(" ".join(str(words).split()).encode(errors="backslashreplace"))


def some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"
