"""Writes the tables of `language_models`, and its plot of perplexity against speed."""

from .tables import markdown, rewrite, times

SPEEDS = {"reading": "Reading a prompt", "writing": "Writing a token"}
MARKERS = {"int4": "D", "50%": "o", "2:4": "s", "70%": "^"}
MARKERS |= {"int4/32": "P", "int3/32": "X", "causal-lm.yaml": "*"}


def publish(results, docs):
    tables = {name: table(rows) for name, rows in results.items() if rows}
    for name, text in tables.items():
        print(f"\n### {name}\n\n{text}")
    if docs is not None:
        rewrite(docs / "accuracy.md", tables)
        draw(results, docs / "quality-and-speed.png")


def table(rows):
    lines = [["", "Perplexity", "File", *SPEEDS.values()]]
    for setting, row in rows.items():
        perplexity = f"{row['perplexity']:,.{1 if row['perplexity'] < 1000 else 0}f}"
        speeds = (times(row.get(task)) for task in SPEEDS)
        lines.append([setting, perplexity, f"{row['megabytes']:.0f} MB", *speeds])
    return markdown(lines)


def draw(results, path):
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    figure, colours = Figure(figsize=(9, 6), layout="constrained"), {}
    grid = figure.subplots(len(results), len(SPEEDS), sharey="row", squeeze=False)
    for line, (name, rows) in zip(grid, results.items(), strict=True):
        for axes, (task, title) in zip(line, SPEEDS.items(), strict=True):
            for setting, row in rows.items():
                if task in row:
                    target, _, method = setting.partition(" ")
                    colour = colours.setdefault(method or "refit", f"C{len(colours)}")
                    axes.plot(row[task], row["perplexity"], MARKERS[target], color=colour, ms=7)
            axes.axhline(rows["dense"]["perplexity"], color="grey", linestyle="--")
            axes.axvline(1, color="grey", linestyle="--")
            axes.set(yscale="log", xlabel=f"{title}: speed over dense", title=name.split("/")[1])
            axes.grid(alpha=0.3)
        line[0].set_ylabel("Perplexity (lower is better)")
    timed = {s.split()[0] for rows in results.values() for s in rows if rows[s].keys() & SPEEDS}
    markers = {name: marker for name, marker in MARKERS.items() if name in timed}
    shapes = [Line2D([], [], c="black", marker=m, ls="", label=n) for n, m in markers.items()]
    methods = [Patch(color=colour, label=method) for method, colour in colours.items()]
    dense = Line2D([], [], color="grey", linestyle="--", label="dense")
    figure.legend(handles=[*shapes, *methods, dense], loc="outside right center")
    figure.savefig(path, dpi=100)
