"""Plots speed-up against sparsity, from the same results as the tables."""

from .tables import by_info, speed_up

TABLE = "Sparse int4, 1 thread"


def draw(results, path):
    cases = [case for case in results["benchmarks"] if case["group"] == TABLE]
    cases = [case for case in cases if case["extra_info"]["row"].endswith("% sparse")]
    if not cases:
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for column, own in by_info(cases, "column").items():
        rows = by_info(own, "row")
        sparsities = [int(row.partition("%")[0]) for row in rows]
        axes.plot(
            sparsities, [speed_up(cell, "dense") for cell in rows.values()], "o-", label=column
        )
    axes.axhline(1, color="grey", linestyle="--", label="dense float32")
    axes.set(xlabel="Sparsity (%)", ylabel="Speed-up over dense", ylim=0, title=TABLE)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)
