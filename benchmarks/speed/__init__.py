"""Time to a solved posterior, steps a second, and growth, beside NumPyro and Pyro."""

import importlib.util
from pathlib import Path

from ..posteriors import data_directory
from . import catalogue, check, growth, methods, report, solve, step_models, steps, tune
from .process import Launcher
from .records import Records

MEASURED = ["solve", "steps", "growth"]
METHODS = [*methods.METHODS, *steps.METHODS]
NAMES = dict.fromkeys([*catalogue.CASES, *step_models.MODELS, *growth.TASKS])
PEER_MODULES = ["ports", "nuts", "flows", "coupling"]


def add_arguments(parser):
    add = parser.add_argument
    add("--data", type=data_directory, required=True, help="see docs/benchmarks.md")
    add(
        "--part",
        nargs="+",
        choices=[*MEASURED, "report", "ports", "tune"],
        default=MEASURED,
        help="report prints what --record holds, ports checks the NumPyro models, and tune "
        "rewrites the table of NUTS settings",
    )
    add("--only", nargs="+", choices=NAMES, metavar="CASE", help=", ".join(NAMES))
    add(
        "--methods",
        nargs="+",
        choices=METHODS,
        default=METHODS,
        metavar="METHOD",
        help=", ".join(METHODS),
    )
    add("--device", choices=["cpu", "cuda"], default="cpu", help="cuda needs JAX for CUDA too")
    add("--cache", type=Path, default=Path("build/speed"), help="for reference draws and kernels")
    add("--record", type=Path, help="a file of JSON lines, which is read and appended to")
    add("--plot", type=Path, help="a picture of error against time")
    add("--limit", type=float, default=600.0, help="the most seconds for one fit")
    add(
        "--patience",
        type=float,
        default=1.2,
        help="stop a peer at this multiple of the fastest peer's time; inf lets each finish",
    )


def _require_peers(options):
    parts = set(options.part)
    in_numpyro = any(method.startswith("numpyro") for method in options.methods)
    for_reference = "solve" in parts and catalogue.chosen(catalogue.GROUPS["fresh"], options)
    needed = parts & {"ports", "tune"} or (in_numpyro and parts & {"solve", "steps"})
    if (needed or for_reference) and not importlib.util.find_spec("numpyro"):
        raise SystemExit("This needs NumPyro: pip install -e '.[peers]'")


def run(options):
    _require_peers(options)
    launch = Launcher(
        options.threads, [f"{__name__}.peer.{name}" for name in PEER_MODULES], device=options.device
    )
    records = Records(options.record, len(launch.cores))
    if "ports" in options.part:
        check.run(options, launch)
    if "tune" in options.part:
        tune.run(options, launch)
    if "solve" in options.part:
        solve.run(options, launch, records)
    if {"solve", "report"} & set(options.part):
        report.print_tables(records, options)
    if options.plot:
        report.plot(records, options.plot)
    if "steps" in options.part:
        steps.run(options, launch, records)
    if "growth" in options.part:
        growth.run(options, Launcher(options.threads, afresh=True, device=options.device), records)
