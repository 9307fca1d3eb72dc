"""The code in the manual and in the docstrings runs."""

import copy
import doctest
import re
import shlex
import shutil
from importlib import import_module

import pytest
import torch
from commands import ROOT, train
from torch import nn

import orchestrator as orc


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(
            f"docs/{name}.md"
            for name in ["library", "capture", "for-each", "sweeps", "tables", "tutorial", "pretrained"]
        ),
    ],
)
def test_the_python_in_the_docs_runs(page, ray_session, work):
    assert blocks(page, "python")
    exec("\n".join(blocks(page, "python")), {"__name__": "docs"})


@pytest.mark.slow
def test_the_tutorials_file_trains(work, monkeypatch):
    monkeypatch.syspath_prepend(work)
    (work / "mine.py").write_text(*blocks("docs/tutorial.md", "py"))
    _, _, *options = shlex.split(blocks("docs/tutorial.md", "sh")[0].splitlines()[0])
    assert train("run", *options)["recorded"]


@pytest.mark.parametrize("name", orc.__all__)
def test_a_public_name_has_an_example_that_runs_and_is_in_the_reference(name, work):
    shutil.copytree(ROOT / "tests/fixtures/run-format-1", "runs/prices")
    shutil.copy(ROOT / "tests/fixtures/table.csv", "new.csv")
    public, runner = getattr(orc, name), doctest.DocTestRunner()
    names = {"orc": orc, "torch": torch, "nn": nn, "copy": copy}
    (found,) = doctest.DocTestFinder(recurse=False).find(public, module=import_module(public.__module__), globs=names)
    runner.run(found)
    assert runner.tries and not runner.failures
    assert f"::: {public.__module__}.{name}\n" in (ROOT / "docs/api.md").read_text()
