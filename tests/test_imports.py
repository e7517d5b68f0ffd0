"""Imports run one way: down the table in docs/design.md."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_a_module_imports_only_from_its_own_folder_and_those_above_it():
    table = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/design.md").read_text("utf-8"), re.MULTILINE)
    order = re.findall(r"`(\w+)(?:/|\.py)`", " ".join(table))
    for path in (ROOT / "pyro_ext").rglob("*.py"):
        parts = path.relative_to(ROOT / "pyro_ext").with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text("utf-8"))) if parts != ("__init__",) else ():
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                other = (node.module or node.names[0].name).split(".")[0]
                assert order.index(other) <= order.index(parts[0]), f"{path} imports {other}"
