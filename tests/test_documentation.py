import re
import runpy
from pathlib import Path

import pytest

import unalike
from benchmarks.suite import tables
from docs import generate_api

ROOT = Path(__file__).parents[1]
EXPECTED_OUTPUT_PATTERNS = {
    "quick_start": r"attach=True: accuracy 0\.[89]",
    "explicit_terms": r"accuracy 0\.[89]",
    "autoencoder": r"3-NN accuracy 0\.[89]",
    "bag_of_features": r"bof: accuracy 0\.[789]",
    "energy_models": r"(?s)cover 0\.[789].*new rows.*all classes 0\.[7-9]",
    "compare_with_lightning": r"dropout +control +0\.[789]",
    "compare_with_transformers": r"ldm +diversity +(1|0\.[6-9]\d*) ",
    "walk_through": r"(?s)About \d+% of.*has \d+% of the FLOPs.*0\.9\d+ before, 0\.9\d+ after.*with it.*wld-blocks",
    "with_lightning": "unalike/penalty",
    "with_transformers": "unalike/penalty",
}


@pytest.mark.filterwarnings("ignore::UserWarning:(lightning|torch.utils.data)")
@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("examples/*.py")))
def test_example_prints_the_expected_output(name, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert re.search(EXPECTED_OUTPUT_PATTERNS[name], capsys.readouterr().out)


def extract_code_identifiers(markdown):
    """Return the identifiers that occur in the fenced blocks, indented blocks and inline code of `markdown`."""
    code_spans = re.findall(r"(?ms)^```.*?^```|^    [^\n]*|`[^`]+`", markdown)
    return set(re.findall(r"\w+(?:-\w+)*", " ".join(code_spans)))


def test_identifier_extraction_ignores_prose_and_substrings():
    assert extract_code_identifiers("We load `wld-logdet` and `unalike.attachments(m)`.") == {
        "wld-logdet",
        "unalike",
        "attachments",
        "m",
    }


def test_every_public_name_is_documented():
    documented_names = set().union(
        *(extract_code_identifiers(path.read_text(encoding="utf-8")) for path in ROOT.glob("docs/guides/*.md"))
    )
    modules = [unalike, unalike.functional, unalike.nn, unalike.generalization, unalike.sklearn, unalike.systems]
    names = {name for module in modules for name in module.__all__} | set(unalike.penalties.PENALTIES)
    assert sorted(names - documented_names) == []


def test_regularization_page_matches_the_stored_results():
    assert tables.PAGE_PATH.read_text(encoding="utf-8") == tables.render_page()


def test_api_reference_matches_the_docstrings():
    actual = {path.name: path.read_text(encoding="utf-8") for path in generate_api.API_DIRECTORY.iterdir()}
    assert actual == generate_api.render_pages(), "Run python -m docs.generate_api."


def list_heading_anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_relative_links_resolve():
    broken_links = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        text = re.sub(r"(?ms)^```.*?^```|`[^`\n]*`", "", page.read_text(encoding="utf-8"))
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]*))?\)", text):
            path = page.parent / target if target else page
            if not path.exists() or (anchor and anchor not in list_heading_anchors(path)):
                broken_links.append(f"{page.relative_to(ROOT)}: {target}#{anchor}")
    assert broken_links == []
