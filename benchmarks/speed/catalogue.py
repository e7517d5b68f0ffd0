"""The cases to solve, with reference draws that are made on demand for the fresh ones."""

import ast
import hashlib
import inspect

import numpy as np

from ..cases import fresh, large
from ..cases.posteriors import Case
from ..posteriors import SUITES

GROUPS = {"yardstick": list(SUITES), "fresh": list(fresh.CASES)}
CASES = [name for names in GROUPS.values() for name in names]


def chosen(names, options):
    return [name for name in names if not options.only or name in options.only]


def load(name, options):
    if name in SUITES:
        return SUITES[name].load(name, options.data)
    return Case(*fresh.program(name), large.read_draws(_reference_path(name, options)))


def ensure_reference(name, options, launch):
    if name in fresh.CASES and not _reference_path(name, options).exists():
        draws, diagnostics = launch(_reference, name)
        print(f"Reference draws for {name}: {diagnostics}", flush=True)
        options.cache.mkdir(parents=True, exist_ok=True)
        np.savez(_reference_path(name, options), **draws)


def _reference(name):
    from .peer import ports, reference

    return reference.draw(ports.port(name, fresh.program(name)[1]))


def _reference_path(name, options):
    """Named after the case's code, so that an edited case gets new draws."""
    code = ast.unparse(ast.parse(inspect.getsource(fresh.CASES[name])))
    return options.cache / f"{name}-{hashlib.sha256(code.encode()).hexdigest()[:8]}.npz"
