"""HTML helpers for both a run's report and the page that compares runs."""

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

CONTENT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def html_document(title: str, opening: str, sections: dict[str, str]) -> str:
    """Return a whole page that runs no script and loads no other file.

    `opening` is the HTML below the title, and `sections` has each section's HTML by its heading. An empty
    section is left out.
    """
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    body = "".join(f"<section><h2>{name}</h2>{html}</section>\n" for name, html in sections.items() if html)
    return (
        f'<!doctype html><html lang="en"><head><meta charset="utf-8"><title>{escape(title)}</title>'
        f'<meta http-equiv="Content-Security-Policy" content="{CONTENT_POLICY}">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><style>{style}</style></head>'
        f"<body><h1>{escape(title)}</h1>{opening}{body}</body></html>\n"
    )


def html_note(text: str) -> str:
    """Return plain text as a paragraph in grey."""
    return f'<p class="quiet">{escape(text)}</p>'


def html_table(headings: Sequence[str], rows: Iterable[Sequence[str]], css_class: str = "") -> str:
    """Return a table. The headings and the first cell of each row are plain text; other cells are HTML."""
    head = "".join(f"<th>{escape(heading)}</th>" for heading in headings)
    body = ""
    for name, *cells in rows:
        body += f"<tr><th>{escape(name)}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return f'<div class="wide {css_class}">{table}</div>'


def fraction_cells(fraction: float) -> list[str]:
    """Return two cells of a table that show a fraction from 0 to 1: as a percentage, and as a bar."""
    return [f"{fraction:.0%}", f'<meter value="{fraction:.4f}"></meter>']
