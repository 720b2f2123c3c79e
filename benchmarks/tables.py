"""Markdown tables from pytest-benchmark's results, and their places in the docs."""

import re
from collections import defaultdict
from statistics import geometric_mean, median, quantiles


def group_by(cases, key):
    groups = defaultdict(list)
    for case in cases:
        groups[key(case)].append(case)
    return groups


def by_info(cases, name):
    return group_by(cases, lambda case: case["extra_info"][name])


def speed_up(cases, peer):
    """The geometric mean over `cases` of the peer's median time over ours, or None."""
    ratios = [
        case["extra_info"]["peers"][peer] / case["stats"]["median"]
        for case in cases
        if peer in case["extra_info"]["peers"]
    ]
    return geometric_mean(ratios) if ratios else None


def times(ratio):
    if ratio is None:
        return ""
    return f"{ratio:.0f}x" if ratio >= 20 else f"{ratio:.1f}x" if ratio >= 2 else f"{ratio:.2f}x"


def share_of_ceiling(cases):
    if not cases or not all(case["extra_info"]["seconds_at_ceiling"] for case in cases):
        return ""
    shares = (case["extra_info"]["seconds_at_ceiling"] / case["stats"]["median"] for case in cases)
    return f"{geometric_mean(shares):.0%}"


def milliseconds(seconds):
    return f"{float(f'{1e3 * seconds:.3g}'):,g} ms"


def our_time(cases):
    """The median, and half the range between the quartiles."""
    seconds = geometric_mean(case["stats"]["median"] for case in cases)
    spread = max(case["stats"]["iqr"] / case["stats"]["median"] / 2 for case in cases)
    return f"{milliseconds(seconds)} ±{spread:.0%}"


def names_in(cases, field):
    return list(dict.fromkeys(name for case in cases for name in case["extra_info"][field]))


def peers_as_columns(cases):
    peers, facts = names_in(cases, "peers"), names_in(cases, "facts")
    lines = [["", "Ours", *(f"Over {peer}" for peer in peers), "Of ceiling", *facts]]
    for row, own in by_info(cases, "row").items():
        ratios = (times(speed_up(own, peer)) for peer in peers)
        given = (str(own[0]["extra_info"]["facts"].get(name, "")) for name in facts)
        lines.append([row, our_time(own), *ratios, share_of_ceiling(own), *given])
    return lines


def peers_as_rows(cases):
    """The first peer's line of each row also carries the share of the ceiling, in brackets."""
    columns = list(by_info(cases, "column"))
    lines = [["", "Over", *columns]]
    for row, own in by_info(cases, "row").items():
        cells = by_info(own, "column")
        for place, peer in enumerate(names_in(own, "peers")):
            line = ["" if place else row, peer]
            for column in columns:
                share = "" if place else share_of_ceiling(cells[column])
                line.append(times(speed_up(cells[column], peer)) + (share and f" ({share})"))
            lines.append(line)
    return lines


def facts_as_columns(cases):
    """Return the lines of a table whose benchmark has no peers and takes its own measurements."""
    facts = names_in(cases, "facts")
    infos = (case["extra_info"] for case in cases)
    return [["", *facts], *([info["row"], *map(info["facts"].get, facts)] for info in infos)]


def over_fastest_rival(info):
    """Return the ratio of the medians, and half the range between the quartiles of our times."""
    ours = median(info["samples"])
    low, _, high = quantiles(info["samples"], method="inclusive")
    fastest = min(info["peers"][name] for name in info["rivals"])
    return f"{times(fastest / ours)} ±{(high - low) / ours / 2:.0%}"


def rivals_then_ours(cases):
    """Return, for each section, the peers' times and then our speed over the fastest rival."""
    columns = list(by_info(cases, "column"))
    lines = [["", "", *columns]]
    cases = sorted(cases, key=lambda case: case["extra_info"]["threads"])
    for section, own in by_info(cases, "section").items():
        rows = defaultdict(dict)
        for info in (case["extra_info"] for case in own):
            for peer, seconds in info["peers"].items():
                rows[peer][info["column"]] = milliseconds(seconds)
            rows[info["row"]][info["column"]] = over_fastest_rival(info)
        for place, (row, cells) in enumerate(rows.items()):
            lines.append(["" if place else section, row, *(cells.get(c, "") for c in columns)])
    return lines


def layout_of(info):
    if info["peers"] is None:
        return facts_as_columns
    if "rivals" in info:
        return rivals_then_ours
    return peers_as_columns if info["column"] is None else peers_as_rows


def markdown(lines):
    header, *body = zip(
        *(cells for cells in zip(*lines, strict=True) if any(cells[1:])), strict=True
    )
    rule = ["---"] * len(header)
    return "\n".join("| " + " | ".join(cells) + " |" for cells in (header, rule, *body))


def make_tables(results):
    tables = {}
    for name, cases in group_by(results["benchmarks"], lambda case: case["group"]).items():
        tables[name] = markdown(layout_of(cases[0]["extra_info"])(cases))
    return tables


def rewrite(page, tables):
    """Refills each `<!-- table: NAME -->` ... `<!-- end -->` of `page` that `tables` has."""

    def refilled(match):
        name = match["name"]
        return (
            f"<!-- table: {name} -->\n{tables[name]}\n<!-- end -->" if name in tables else match[0]
        )

    place = re.compile(r"<!-- table: (?P<name>.+?) -->.*?<!-- end -->", re.DOTALL)
    page.write_text(place.sub(refilled, page.read_text(encoding="utf-8")), encoding="utf-8")
