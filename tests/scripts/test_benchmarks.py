"""The benchmarks run, and the docs show their stored results. Nothing here is timed."""

import importlib
import json
import re
from pathlib import Path

import pytest
from helpers import ROOT, TINY, finish, parse, rows, start

from esper_harness.base.stats import Estimate

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("results")


def test_the_reference_loop_plays_the_same_episodes_as_esper():
    flags = "--json --rounds 1 --num-envs 1 --host-kinds healthy --host-optimizer adamw --host-val-size 256"
    printed = json.loads(finish(start(ROOT / "benchmarks/throughput.py", TINY, flags)).splitlines()[-1])
    assert printed.keys() == {"reference", "esper", "validation_score"}
    assert printed["validation_score"]["reference"] == pytest.approx(printed["validation_score"]["esper"], abs=0.5)


def test_every_study_is_made_of_valid_commands(results):
    for study in results.studies(results.Args(fashion_mnist=Path("f"))).values():
        assert study.reference in {run.partition("/")[0] for run in study.runs}
        for script, *flags in results.commands(study, Path("runs")).values():
            parse(importlib.import_module(script).Args, flags).check()


def test_the_tables_in_the_docs_are_the_stored_results(results):
    tables = dict(re.findall(r"(?s)<!-- (\w+) -->\n(.*?)<!-- end -->", (ROOT / "docs/results.md").read_text()))
    for name in results.studies(results.Args()):
        overall = [row for row in rows(results.STORED, f"{name}.csv") if row["kind"] == "all"]
        scores = {row["group"]: [float(row[f"score{end}"]) for end in ("", "_low", "_high")] for row in overall}
        shown = re.findall(r"(?m)^\| `(\S+)` \| (.*?) \|", tables[name])
        assert shown and all(score == str(Estimate(*scores[group])) for group, score in shown)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_docs_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_the_demo_grows_the_model_only_where_the_data_has_changed(results, capsys):
    demo = importlib.import_module("demo")
    demo.main(demo.Args(figure=Path("demo.png")))
    changed, known, _ = capsys.readouterr().out.split("\n\n")
    frozen, grown = map(float, re.search(r"accuracy went from (\S+) to (\S+),", changed).groups())
    assert grown > frozen + 20 and "Nothing was planted" in known and Path("demo.png").exists()
