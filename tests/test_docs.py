"""The README, the docs and the package as a new user gets them."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest

import pyro_ext

matplotlib.use("agg")

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """A page's Python blocks, which run one after another."""
    return "\n".join(
        re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    )


@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if examples(page)], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    exec(compile(examples(page), page.name, "exec"), names)
    products = pyro_ext.FitResult, pyro_ext.VariationalTranscoder, pyro_ext.BayesianNetwork
    assert any(isinstance(value, products) for value in names.values())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists()


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    members = [name for name, _ in inspect.getmembers(pyro_ext.FitResult) if name[0] != "_"]
    assert [name for name in [*pyro_ext.__all__, *members] if f"`{name}`" not in reference] == []


def test_the_first_tutorial(tmp_path):
    command = [sys.executable, ROOT / "tutorials/eight_schools.py"]
    environment = {**os.environ, "MPLBACKEND": "agg"}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert "The fit is good" in output
    assert (tmp_path / "eight_schools.png").stat().st_size > 10_000


@pytest.mark.network
def test_the_readme_runs_on_an_installed_wheel(tmp_path):
    """pip builds the wheel from the last commit, by its git URL."""
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.check_call([*pip, "wheel", "--no-deps", "-w", tmp_path, f"git+{ROOT.as_uri()}"])
    (wheel,), site = tmp_path.glob("*.whl"), tmp_path / "site"
    subprocess.check_call([*pip, "install", "--no-deps", "--target", site, wheel])
    assert (site / "pyro_ext/py.typed").exists()
    code = examples(PAGES[0]) + "\nprint(pyro_ext.__file__)"
    run = subprocess.run(
        [sys.executable, "-c", code],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert run.stdout.startswith("converged")
    assert str(site) in run.stdout
    assert "Warning" not in run.stderr
