"""The folders that release 0.1 wrote for the `examples` commands still open."""

import json
import shutil
from pathlib import Path

import pytest
import tiny

import keeptune
from keeptune.jobs.examples.experiment import Experiment

STORED = tiny.FORMAT_1 / "examples"


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "examples"))
    monkeypatch.setattr("keeptune.jobs.examples.rank.render_ranking", lambda *_, **__: "")


def written(name):
    return json.loads((STORED / name / "result.json").read_text())


@pytest.mark.parametrize("name", ["ranking", "halves"])
def test_a_report_is_rebuilt_from_the_whole_result(name):
    assert keeptune.report(name).model_dump(mode="json", exclude_unset=True) == written(name)
    assert "words" in Path(name, "report.html").read_text(encoding="utf-8")


def test_each_command_finds_its_work_done_and_prunes_the_same_rows(monkeypatch):
    monkeypatch.delattr(Experiment, "train")
    rows = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    ranking = keeptune.examples.rank(rows, "ranking", model="words", epochs=6, batch_size=4, lr=0.1)
    assert ranking.model_dump(mode="json")["galleries"] == written("ranking")["galleries"]
    assert Path("ranking/examples.csv").read_bytes() == (STORED / "ranking/examples.csv").read_bytes()
    halves = keeptune.examples.alternate("ranking", "halves", size=2, epochs=1, turns=2, data=rows)
    assert halves.model_dump(mode="json") == written("halves")
    keeptune.examples.prune("ranking", "fewer.jsonl", remove="25%", data="rows.jsonl")
    assert Path("fewer.jsonl").read_bytes() == Path("pruned.jsonl").read_bytes()


def test_conversations_keep_the_hash_that_the_release_stored(chat):
    """A language model's ranking holds its model's absolute path, so it cannot be a fixture."""

    def rank(**more):
        call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
        turns = [
            {"role": "user", "name": "x", "content": "a"},
            {"role": "assistant", "content": "", "reasoning_content": "r", "tool_calls": [call]} | more,
            {"role": "tool", "tool_call_id": "c1", "content": "1"},
            {"role": "assistant", "content": "b"},
        ]
        row = {"messages": turns, "tools": [{"type": "function", "function": {"name": "f"}}]}
        return keeptune.examples.rank([row], "chat", model=chat, epochs=2)

    first, path = rank(), Path("chat/run.json")
    manifest = json.loads(path.read_text())
    assert manifest["inputs"]["data"] == "949413a05967bcedf62c08398241a6a1b206f35c8bc1f6a87f611862362fdc6c"
    with pytest.raises(keeptune.InputError, match="the markup of the data has changed"):
        rank(weight=0)
    del manifest["inputs"]["markup of the data"]
    path.write_text(json.dumps(manifest))
    assert rank().runs == first.runs
