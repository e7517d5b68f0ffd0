"""The table of NUTS settings for each case, so that timed runs do not search."""

import json
from pathlib import Path

from . import catalogue

TABLE = Path(__file__).with_name("nuts.json")


def settings():
    return json.loads(TABLE.read_text())


def _search(name, options):
    from .peer import ports, search

    case = catalogue.load(name, options)
    return search.quickest(ports.port(name, case.args), case.reference, options.seeds)


def run(options, launch):
    for name in catalogue.chosen(catalogue.CASES, options):
        catalogue.ensure_reference(name, options, launch)
        seconds, best = launch(_search, name, options)
        print(f"{name:26}{seconds:7.2f} s of sampling  {best or 'not solved'}", flush=True)
        if best:
            table = sorted({**settings(), name: best}.items())
            rows = ",\n".join(f'  "{case}": {json.dumps(row)}' for case, row in table)
            TABLE.write_text(f"{{\n{rows}\n}}\n")
