"""Seconds from the call to a solved posterior, with an empty compile cache and with a warm one."""

import contextlib
import math
import sys
import tempfile
from functools import partial

from ..cases.posteriors import score
from . import catalogue
from .methods import METHODS, NUMPYRO_NUTS, OURS
from .process import Unfinished, timed
from .records import COLD, WARM

IN_FULL = (OURS, NUMPYRO_NUTS)


def measure(name, method, seed, limit, options):
    case = catalogue.load(name, options)
    draws, seconds = timed(METHODS[method].prepare(name, case, seed), limit)
    error = score(draws, case.reference)
    return {"seconds": seconds} | ({"error": error} if math.isfinite(error) else {})


def _rehearse(name, method, seed, options):
    timed(METHODS[method].rehearse(name, catalogue.load(name, options), seed), options.limit)


def _limit(name, method, cache, options, records):
    """A peer that has taken longer than the fastest one can no longer be the fastest."""
    fastest = records.fastest_peer(name, cache)
    if method in IN_FULL or fastest is None or fastest.method == method:
        return options.limit
    return min(options.limit, options.patience * fastest.seconds)


def _cold_and_warm(name, method, seed, options, launch, records):
    with tempfile.TemporaryDirectory() as folder:
        launch = partial(launch, compile_cache=folder)
        result = {}
        for cache in (COLD, WARM):
            if "failure" in result and METHODS[method].rehearse:
                with contextlib.suppress(Unfinished):
                    launch(_rehearse, name, method, seed, options)
            if cache == COLD or METHODS[method].compiles:
                limit = _limit(name, method, cache, options, records)
                try:
                    result = launch(measure, name, method, seed, limit, options)
                except Unfinished as failure:
                    result = {"failure": str(failure), "limit": limit}
            records.add(part="solve", case=name, method=method, cache=cache, seed=seed, **result)
            figures = (f"{k} {v:.3g}" if k != "failure" else v for k, v in result.items())
            print(f"{name} {method} seed {seed} {cache}:", ", ".join(figures), file=sys.stderr)


def _contends(name, method, records):
    fastest = (records.fastest_peer(name, cache) for cache in (COLD, WARM))
    return method in IN_FULL or any(runs and runs.method == method for runs in fastest)


def run(options, launch, records):
    """The methods take turns, so that all see the same machine. A beaten peer gets one seed."""
    for name in catalogue.chosen(catalogue.CASES, options):
        catalogue.ensure_reference(name, options, launch)
        for index, seed in enumerate(options.seeds):
            for method in METHODS:
                if method in options.methods and (index == 0 or _contends(name, method, records)):
                    _cold_and_warm(name, method, seed, options, launch, records)
