"""Shows the models that a search tries: as lines of progress, as JSON, and in a plot."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..comparison.result import ratio
from ..recommendation.options import Goal
from ..recommendation.search import Trial
from ..utils.errors import install_hint, warn
from .terminal import tell


def announcer() -> Callable[[Trial, bool], None]:
    """Return a function that prints each trial as it ends."""
    numbers = itertools.count(1)

    def announce(trial: Trial, passes: bool) -> None:
        parts = [
            "" if trial.failed_check is None else f"but {trial.failed_check:.4f} on other examples",
            f"{trial.nbytes / 1e6:,.1f} MB",
            f"{trial.sparsity:.0%} of the blocks pruned" * (trial.sparsity > 0),
            ratio(trial.speedup, 1, "faster", "slower"),
            f"distilled for {trial.minutes:.3g} min" * (trial.minutes > 0),
        ]
        tell(
            f"Trial {next(numbers)} {'passes' if passes else 'misses'}: fidelity "
            f"{trial.fidelity:.4f} +/- {trial.standard_error:.4f}, {', '.join(filter(None, parts))}"
        )

    return announce


def to_json(trial: Trial, is_chosen: bool) -> dict[str, Any]:
    figures = {name: value for name, value in vars(trial).items() if name != "plan"}
    return figures | {"is_chosen": is_chosen}


def check_plot(path: Path, searches: bool, out: Path) -> None:
    """Raise now if the plot could not be drawn at the end."""
    if not searches:
        raise ValueError("--plot shows the trials of a search; add --fidelity or --goal size.")
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ValueError(f"--plot needs matplotlib; {install_hint('plots')}.") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot: name a .png, .svg or .pdf file, found {str(path)!r}.")
    if not path.parent.is_dir() and path.parent.resolve() != out.resolve():
        raise ValueError(f"--plot: the folder {path.parent} does not exist; create it.")


def plot(
    path: Path, trials: Sequence[Trial], chosen: Trial | None, goal: Goal, fidelity: float | None
) -> None:
    """Draw fidelity against speed or size. The model is saved by now, so a failure only warns."""
    from matplotlib.figure import Figure

    by_speed = goal == "speed" and all(trial.speedup for trial in trials)
    axes = (figure := Figure(figsize=(7, 4.4), layout="constrained")).subplots()
    for number, trial in enumerate(trials, 1):
        point = (by_speed and trial.speedup) or trial.nbytes / 1e6, trial.fidelity
        look = {"color": "#e8871e", "markersize": 13} if trial is chosen else {"color": "#1f5c99"}
        axes.errorbar(*point, trial.standard_error, marker="*" if trial is chosen else "o", **look)
        label = f"{number}{', distilled' * (trial.minutes > 0)}{', chosen' * (trial is chosen)}"
        axes.annotate(label, point, (7, 5), textcoords="offset points")
    axes.axhline(fidelity or trials[0].fidelity, color="grey", linestyle="--", label="to keep")
    axes.set_xlabel("speed over the original" if by_speed else "size in MB")
    axes.set_ylabel("fidelity on held-out data")
    axes.margins(0.2, 0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    try:
        figure.savefig(path, dpi=130)
    except OSError as error:
        warn(f"{path}: the plot could not be written: {error.strerror}.")
