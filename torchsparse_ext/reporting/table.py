"""A table that prints as text or as HTML. Its cells are never interpreted as markup."""

import html
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from ..utils.text import printable


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Collection[str] = ()  # headings of the right-aligned columns
    notes: Sequence[str] = ()  # lines printed below the table

    def to_text(self) -> str:
        """Return the table as text, as wide as its cells need, so that no name is truncated."""
        from rich.cells import cell_len

        rows = [[printable(cell) for cell in row] for row in (self.headings, *self.rows)]
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

        def padded(heading: str, cell: str, width: int) -> str:
            padding = " " * (width - cell_len(cell))
            return padding + cell if heading in self.numeric else cell + padding

        head, *body = ("  ".join(map(padded, self.headings, row, widths)).rstrip() for row in rows)
        rule = "-" * (sum(widths) + 2 * len(widths) - 2)
        return "\n".join([head, rule, *body, *map(printable, self.notes)])

    def to_html(self) -> str:
        def line(tag: str, row: Sequence[str]) -> str:
            cells = (
                f'<{tag} style="text-align:{"right" if heading in self.numeric else "left"}">'
                f"{_escaped(cell)}</{tag}>"
                for heading, cell in zip(self.headings, row, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        body = "\n".join(line("td", row) for row in self.rows)
        # The classes stop MathJax from rendering text between dollar signs as a formula.
        return (
            '<div class="tex2jax_ignore mathjax_ignore"><table>\n'
            f"<thead>{line('th', self.headings)}</thead>\n<tbody>\n{body}\n</tbody></table>\n"
            f"<p>{'<br>'.join(map(_escaped, self.notes))}</p></div>"
        )


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def group_across_blocks(names: Iterable[str]) -> dict[str, list[str]]:
    """Group names that differ only in their first index, under labels like `layers.*.up (x6)`."""
    groups = defaultdict(list)
    for name in names:
        groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", name, count=1)].append(name)
    return {
        f"{pattern} (x{len(found)})" if found[1:] else found[0] or "(model)": found
        for pattern, found in groups.items()
    }


def bit_widths(bits: int | None, activation_bits: int | None) -> str:
    """Return "4" for 4-bit weights, or "4/a8" if activations are quantized to 8 bits too."""
    return f"{bits or '-'}{f'/a{activation_bits}' if activation_bits else ''}"
