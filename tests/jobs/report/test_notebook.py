import shutil
from pathlib import Path

import nbformat
import pytest
import tiny
from bs4 import BeautifulSoup
from IPython.core.formatters import DisplayFormatter
from nbclient import NotebookClient

import keeptune

DOCS = Path(__file__).parents[3] / "docs"


def shown(result):
    return DisplayFormatter().format(result)[0]


def page_in(bundle):
    (frame,) = BeautifulSoup(bundle["text/html"], "lxml").body.children
    assert frame.name == "iframe" and frame["sandbox"] == []
    return BeautifulSoup(frame["srcdoc"], "lxml")


def test_a_result_shows_its_summary_and_then_its_curves_but_no_scored_row(forgetful, tmp_path):
    run = shutil.copytree(forgetful, tmp_path / "run")
    result = keeptune.report(run)
    bundle = shown(result)
    page = page_in(bundle)
    assert page.h1.text == result.verdict.headline
    assert result.verdict.headline in " ".join(bundle["text/plain"].split())
    charts = [chart["aria-label"] for chart in page.section.select("[role=img]:has(svg)")]
    assert charts[:3] == ["Learning", "Forgetting", "Training loss"]
    assert "QTY=" in BeautifulSoup((run / "report.html").read_text(), "lxml").text and "QTY=" not in page.text

    shutil.rmtree(run)
    assert page_in(shown(result)).h1.text == result.verdict.headline
    assert result == keeptune.Result.model_validate_json(result.model_dump_json())


def test_a_users_text_stays_text(forgetful):
    result = keeptune.Result.model_validate_json((forgetful / "result.json").read_text())
    words = '"></iframe><script>alert(1)</script>&lt;'
    page = page_in(shown(result.model_copy(update={"warnings": [words]})))
    assert words in page.text and not page.script


@pytest.mark.slow
@pytest.mark.parametrize(
    "stored", ["sweep", "study", "inspect", "tasks", "tasks-run/run", "facts/run", "examples/ranking"]
)
def test_the_results_of_other_jobs_show_their_reports(stored, tmp_path):
    result = keeptune.report(tiny.FORMAT_1 / stored, out=tmp_path / "page.html")
    assert (
        page_in(shown(result)).h1.text == BeautifulSoup((tmp_path / "page.html").read_text(), "lxml").h1.text
    )


def test_what_has_no_page_is_shown_as_text(new_file):
    preview = keeptune.data(new_file)
    assert shown(preview).keys() == {"text/plain"} and "150 usable rows" in shown(preview)["text/plain"]
    assert shown(preview.lengths) == {"text/plain": repr(preview.lengths)}


class Watching(NotebookClient):
    """A bar is gone from the finished notebook, so its updates are kept as they arrive."""

    def process_message(self, message, cell, cell_index):
        if message["msg_type"] == "update_display_data":
            self.updates.append(message["content"]["data"]["text/html"])
        return super().process_message(message, cell, cell_index)


@pytest.mark.slow
def test_the_example_notebook_runs(chat, tmp_path):
    (folder := tmp_path / "docs").mkdir()
    for name in "tickets.csv", "tickets_test.csv":
        shutil.copy(DOCS / name, folder)
    notebook = nbformat.read(DOCS / "notebook.ipynb", as_version=4)
    nbformat.validate(notebook)
    small = "steps=2, lr=1e-3, max_length=160, probe_tokens=40, eval_learn="
    for cell in notebook.cells:
        cell.source = cell.source.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(chat))
        cell.source = cell.source.replace("eval_learn=", small)
    client = Watching(notebook, timeout=600, resources={"metadata": {"path": folder}})
    client.updates = []
    client.execute()

    outputs = {cell.id: cell.outputs for cell in notebook.cells if cell.cell_type == "code"}
    assert "120 usable rows" in outputs["data"][-1].data["text/plain"]
    assert page_in(outputs["tune"][-1].data).section.svg
    assert any("<progress value=" in update for update in client.updates)
    assert "<progress" not in str(outputs["tune"][:-1])
    assert any("Tuned" in str(one) and "Base" in str(one) for one in outputs["chat"])
