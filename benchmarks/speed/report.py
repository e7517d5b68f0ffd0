"""The tables of time to a solved posterior, and the plot of error against time."""

import math
import statistics

from ..cases.posteriors import SOLVED
from . import catalogue
from .methods import METHODS, OURS
from .records import COLD, WARM, spread


def _cell(runs):
    if runs is None:
        return f"{'':34}"
    return f"{spread(runs.times):>26}{runs.error:7.3f}{' ' if runs.solves else '*'}"


def _summary(group, rows):
    solved = sum(ours.solves for ours, _ in rows.values())
    line = f"{group}: ours solves {solved} of {len(rows)}"
    ratios = {name: ratio for name, (_, ratio) in rows.items() if 0 < ratio < math.inf}
    if not ratios:
        return line
    worst, mean = min(ratios, key=ratios.get), statistics.geometric_mean(ratios.values())
    line += f"; geometric mean ratio {mean:.2f} over {len(ratios)}"
    return f"{line}; worst {ratios[worst]:.2f} ({worst})"


def print_tables(records, options):
    for cache in (COLD, WARM):
        print(f"\nSeconds with a {cache} cache and median errors. A star marks a case not solved.")
        print(f"{'':26}{'ours':>26}{'error':>7} {'fastest peer':>26}{'error':>7}{'':16}  ratio")
        for group, names in catalogue.GROUPS.items():
            rows = {}
            for name in catalogue.chosen(names, options):
                ours, peer = records.runs(name, cache).get(OURS), records.fastest_peer(name, cache)
                ratio = peer.seconds / ours.seconds if ours and peer else math.nan
                if ours or peer:
                    which = peer.method if peer else ""
                    print(f"{name:26}{_cell(ours)}{_cell(peer)} {which:14}{ratio:7.2f}")
                if ours:
                    rows[name] = ours, ratio
            if rows:
                print(_summary(group, rows))


def plot(records, path):
    """A point for each case and method. A run that was cut short has no error, and no point."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.5), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, cache in zip(panels, (COLD, WARM), strict=True):
        cases = [records.runs(name, cache) for name in catalogue.CASES]
        for index, method in enumerate(METHODS):
            runs = [case[method] for case in cases if method in case]
            if points := [(r.seconds, r.error) for r in runs if math.isfinite(r.error)]:
                style = {"color": f"C{index}", "marker": "os^vDP"[index], "alpha": 0.8}
                axes.scatter(*zip(*points, strict=True), label=method, **style)
        axes.axhline(SOLVED, color="grey", linestyle="--", linewidth=1, label="solved below")
        axes.set(xscale="log", yscale="log", title=f"{cache.capitalize()} compile cache")
        axes.set_xlabel("Seconds from the call to the draws")
    panels[0].set_ylabel("Error")
    panels[0].legend()
    figure.savefig(path, dpi=120)
