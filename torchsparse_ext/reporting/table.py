"""One table for terminals and notebooks. Its cells are text, and never read as markup."""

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
    numeric: Collection[str] = ()  # the headings of the columns that are set to the right
    notes: Sequence[str] = ()  # lines below it

    def to_text(self) -> str:
        """As wide as its cells, so that a name is never cut."""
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
        # The classes keep MathJax from reading what stands between two dollar signs.
        return (
            '<div class="tex2jax_ignore mathjax_ignore"><table>\n'
            f"<thead>{line('th', self.headings)}</thead>\n<tbody>\n{body}\n</tbody></table>\n"
            f"<p>{'<br>'.join(map(_escaped, self.notes))}</p></div>"
        )


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def alike(names: Iterable[str]) -> dict[str, list[str]]:
    """Names that differ only in their first index, such as `layers.*.up`, under a label each."""
    groups = defaultdict(list)
    for name in names:
        groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", name, count=1)].append(name)
    return {
        f"{pattern} (x{len(found)})" if found[1:] else found[0] or "(model)": found
        for pattern, found in groups.items()
    }


def bit_widths(bits: int | None, activation_bits: int | None) -> str:
    """Such as "4", or "4/a8" where inputs are rounded too."""
    return f"{bits or '-'}{f'/a{activation_bits}' if activation_bits else ''}"
