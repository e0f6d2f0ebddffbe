"""The inspection that release 0.1 stored in tests/fixtures/format-1."""

import json
import shutil
from pathlib import Path

import pytest
import tiny

import keeptune
from keeptune.models.source import ModelSource


def test_its_report_is_rebuilt_and_the_command_measures_nothing_again(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tiny.FORMAT_1, tmp_path / "stored"))
    monkeypatch.setattr(ModelSource, "load", lambda *_, **__: pytest.fail("a model was loaded"))
    stored = json.loads(Path("inspect/result.json").read_bytes())
    result = keeptune.report("inspect")
    assert result.model_dump(mode="json", exclude_unset=True) == stored
    assert "<svg" in Path("inspect/report.html").read_text(encoding="utf-8")
    again = keeptune.inspect("base", "finished/model", data="rows.jsonl", out="inspect", probe_tokens=100)
    assert again == result
