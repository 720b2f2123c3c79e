"""The object that `compare` returns, and how it prints."""

from dataclasses import dataclass

from ..reporting.table import Table
from .outputs import Metric

# For each figure: its heading, and what it is taken over.
FIGURES = {
    "agreement": ("same top answer", "answers"),
    "kl": ("KL divergence", "answers"),
    "cosine": ("cosine to the original", "vectors"),
    "correlation": ("correlation of the scores", "scores"),
}


@dataclass(frozen=True)
class Comparison:
    """How a compressed model differs from its original. A figure that does not apply is None."""

    fidelity: float  # the figure that `metric` names; 1 if nothing has changed
    metric: Metric
    standard_error: float  # of `fidelity`
    count: int  # how many answers, vectors or scores were compared
    agreement: float | None
    kl: float | None
    cosine: float | None
    correlation: float | None
    speedup: float | None
    original_nbytes: int
    compressed_nbytes: int

    def __repr__(self) -> str:
        return self.table().to_text()

    def _repr_html_(self) -> str:
        return self.table().to_html()

    def table(self) -> Table:
        sizes = self.original_nbytes, self.compressed_nbytes
        rows = [["bytes in memory", *(f"{n:,}" for n in sizes), ratio(*sizes, "smaller", "larger")]]
        if self.speedup is not None:
            rows.append(["speed", "", "", ratio(self.speedup, 1, "faster", "slower")])
        rows += self.fidelity_rows()
        headings = ["", "original", "compressed", "change"]
        return Table(headings, rows, headings[1:3], [f"{self.summary()}."])

    def fidelity_rows(self) -> list[list[str]]:
        """Return a heading, two figures and an empty cell for each figure that applies."""
        return [
            [heading, "", format(value, ".1%" if name == "agreement" else ".4f"), ""]
            for name, (heading, _) in FIGURES.items()
            if (value := getattr(self, name)) is not None
        ]

    def summary(self) -> str:
        heading, unit = FIGURES[self.metric]
        return (
            f"Fidelity {self.fidelity:.4f} ({heading}; {self.count:,} {unit}, "
            f"standard error {self.standard_error:.4f})"
        )


def ratio(old: float | None, new: float | None, fallen: str, risen: str) -> str:
    """Describe a change, as in "2.50x smaller"."""
    if not (old and new):
        return ""
    return f"{max(old / new, new / old):.2f}x {fallen if new < old else risen}"
