"""Small pieces of printed reports, as text and as HTML."""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence
from typing import Any

from gdjax.run.result import format_coords


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def format_labels(labels: Mapping[str, Any], names: Sequence[str]) -> str:
    """A run's labels on these axes, as in "adam, lr=0.1". A string label is shown without its axis's name."""
    present = (name for name in names if name in labels)
    return ", ".join(labels[n] if isinstance(labels[n], str) else format_coords({n: labels[n]}) for n in present)


def html_report(lines: Sequence[str], rows: Sequence[Sequence[str]], footer: Sequence[str] = ()) -> str:
    """A title with lines below it, then a table whose first row is its head. Every string stays plain text."""

    def tagged(tag: str, texts: Sequence[str]) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    body = "".join(f"<tr>{tagged('td', row)}</tr>" for row in rows[1:])
    table = f"<table><thead><tr>{tagged('th', rows[0])}</tr></thead><tbody>{body}</tbody></table>" if rows else ""
    # These classes keep a notebook from typesetting what lies between two dollar signs.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore">{tagged("strong", lines[:1])}{tagged("div", lines[1:])}'
        f"{table}{tagged('div', footer)}</div>"
    )
