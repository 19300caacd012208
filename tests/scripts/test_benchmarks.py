"""The benchmarks run, and the docs show their stored results. Nothing here is timed."""

import csv
import importlib
import json
import re
from pathlib import Path

import pytest
from helpers import ROOT, TINY, finish, parse, start

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("results")


def test_the_reference_loop_plays_the_same_episodes_as_esper():
    flags = "--json --rounds 1 --num-envs 1 --host-kinds healthy --host-optimizer adamw --host-val-size 256"
    printed = json.loads(finish(start(ROOT / "benchmarks/throughput.py", TINY, flags)).splitlines()[-1])
    assert printed.keys() == {"reference", "esper", "limit", "validation_score", "share_of_matrix_product_rate"}
    assert printed["validation_score"]["reference"] == pytest.approx(printed["validation_score"]["esper"], abs=0.5)


def test_every_study_is_made_of_valid_commands(results):
    for study in results.studies(results.Args(cifar10=Path("c"), fashion_mnist=Path("f"))).values():
        assert study.reference in {run.partition("/")[0] for run in study.runs}
        for script, *flags in results.commands(study, Path("runs")).values():
            parse(importlib.import_module(script).Args, flags).check()


def test_the_tables_in_the_docs_are_the_stored_results(results):
    expected = {}
    for name, study in results.studies(results.Args(cifar10=Path("c"), fashion_mnist=Path("f"))).items():
        if (file := ROOT / f"benchmarks/results/{name}.csv").exists():
            expected |= results.tables(name, study.reference, list(csv.DictReader(file.read_text().splitlines())))
    shown = [pair for page in PAGES for pair in re.findall(r"(?s)<!-- (\w+) -->\n(.*?)<!-- end -->", page.read_text())]
    zoo = ["zoo", "zoo_starts", "zoo_peers_controls", "zoo_fashion", "zoo_cifar10"]
    assert [name for name, _ in shown] == ["stream", *zoo, "headline", "headline_controls"]
    assert all(table == expected[name] for name, table in shown)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_docs_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_filling_an_empty_table_keeps_the_text_after_it(results):
    page = "<!-- a -->\n{}<!-- end -->\nprose\n<!-- b -->\n<!-- end -->\n"
    assert results.with_table(page.format(""), "a", "rows\n") == page.format("rows\n")


def test_the_demo_grows_the_model_only_where_the_data_has_changed(results, capsys):
    demo = importlib.import_module("demo")
    demo.main(demo.Args(figure=Path("demo.png")))
    changed, known, _ = capsys.readouterr().out.split("\n\n")
    frozen, grown = map(float, re.search(r"accuracy went from (\S+) to (\S+),", changed).groups())
    assert grown > frozen + 20 and "Nothing was planted" in known and Path("demo.png").exists()
