"""Raw measurements, kept in memory and as lines of JSON, and their medians."""

import json
import math
import statistics
from dataclasses import dataclass

from ..cases.posteriors import SOLVED
from .methods import NUMPYRO_NUTS, OURS

COLD, WARM = "cold", "warm"


def spread(values, digits=2):
    """The median, then the least and the greatest."""
    median, least, most = (f"{f(values):,.{digits}f}" for f in (statistics.median, min, max))
    return median if len(values) == 1 else f"{median} ({least} to {most})"


@dataclass(frozen=True)
class Runs:
    """One method on one case, over the seeds. An unfinished run has an infinite error."""

    method: str
    times: list[float]
    errors: list[float]

    @property
    def seconds(self):
        return statistics.median(self.times)

    @property
    def error(self):
        return statistics.median(self.errors)

    @property
    def solves(self):
        return self.error <= SOLVED


class Records:
    """Those already in the file count too, if they are for the same number of threads."""

    def __init__(self, path, threads):
        self.path, self.threads = path, threads
        lines = path.read_text().splitlines() if path and path.exists() else []
        self.rows = [row for row in map(json.loads, lines) if row["threads"] == threads]

    def add(self, **row):
        row["threads"] = self.threads
        self.rows.append(row)
        if self.path:
            with self.path.open("a") as file:
                print(json.dumps(row), file=file)

    def runs(self, case, cache):
        """By method, from the latest record of each seed."""
        latest = {}
        for row in self.rows:
            if row["part"] == "solve" and (row["case"], row["cache"]) == (case, cache):
                latest.setdefault(row["method"], {})[row["seed"]] = row
        return {
            method: Runs(
                method,
                [row.get("seconds", math.inf) for row in rows.values()],
                [row.get("error", math.inf) for row in rows.values()],
            )
            for method, rows in latest.items()
        }

    def fastest_peer(self, case, cache):
        """The fastest that solves. Should NUTS miss, its time stands as a lower bound."""
        peers = [
            runs
            for method, runs in self.runs(case, cache).items()
            if method != OURS and (runs.solves or method == NUMPYRO_NUTS)
        ]
        return min(peers, key=lambda runs: runs.seconds, default=None)
