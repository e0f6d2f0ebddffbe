import ast
import re

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from reporting import factory

from keeptune.reporting.card import model_card
from keeptune.runs.records import Export, Fault

ADAPTER = Export(form="adapter", dtype="float32", reload_difference=0.0)


def parsed(card):
    return MarkdownIt().enable(["table", "strikethrough"]).parse(ModelCard(card).text)


def test_the_hub_reads_the_front_matter():
    data = ModelCard(model_card(factory.result())).data
    assert (data.base_model, data.library_name) == ("HuggingFaceTB/SmolLM2-135M", "transformers")
    assert "keeptune" in data.tags


def test_learning_stands_beside_forgetting():
    card = model_card(factory.result())
    assert "| music | learn | 48 | 3.100 → 1.700 | -1.400 [-1.490, -1.310] | -75.3% |" in card
    assert "| general | keep | 48 | 3.100 → 3.120 | +0.020 [+0.014, +0.026] | +2.0% |" in card
    assert "62% → 58% (2 lost, 1 gained)" in card


def test_an_unmeasured_model_says_so():
    assert "Neither learning nor forgetting" in model_card(factory.result(probes={}, builtin=None))


def test_an_adapter_loads_with_peft():
    card = model_card(factory.result(export=ADAPTER))
    assert ModelCard(card).data.library_name == "peft"
    assert 'from_pretrained("HuggingFaceTB/SmolLM2-135M")\nmodel = PeftModel.from_pretrained(' in card


@pytest.mark.parametrize(
    "base", ["/home/owner/my models/tiny", r"C:\owner\tiny", "owner/tiny", "../owner/tiny"]
)
def test_no_local_directory_is_named(base, tmp_path, monkeypatch):
    (tmp_path / "owner" / "tiny").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    fault = Fault(kind="tokenizer", message=f"{base} differs from '/srv/owner/other/tokenizer.json'.")
    card = model_card(factory.result(base=base, faults=[fault], export=ADAPTER))
    assert ModelCard(card).data.base_model is None
    assert "tiny differs from 'tokenizer.json'." in card
    assert "owner" not in card


@pytest.mark.parametrize("name", ["merger_plans", "it"])
def test_a_probe_that_is_named_after_its_file_is_numbered(name):
    result = factory.result()
    sentences = {"headline": f"It forgot {name}.", "learned": "Loss fell.", "lost": f"{name} lost most."}
    probes = {name if old == "general" else old: probe for old, probe in result.probes.items()}
    verdict = result.verdict.model_copy(update=sentences)
    card = model_card(result.model_copy(update={"probes": probes, "verdict": verdict}), [name])
    assert "| keep file 1 | keep | 48 | 3.100 → 3.120 |" in card
    assert "| music | learn |" in card and "Loss fell." in card
    assert not re.search(rf"forgot {name}|lost most|merger|{re.escape(result.training.data)}", card)


def test_names_are_text_not_markdown():
    name = "<img src=x> ![a](b) *c* _d_ `e` ~~f~~ | &lt;\n\n# g\n```"
    tokens = parsed(model_card(factory.saturated(name).result))
    inline = [child for token in tokens for child in token.children or []]
    assert {child.type for child in inline} == {"text", "strong_open", "strong_close"}
    assert " ".join(name.split()) in [child.content for child in inline]
    assert sum(token.type == "heading_open" for token in tokens) == 4


@pytest.mark.parametrize("separator", ["\n\n", " ", '"\n```\n'])
def test_the_prompt_separator_is_given_exactly(separator):
    card = model_card(factory.result(export=ADAPTER.model_copy(update={"prompt_separator": separator})))
    loading, prompting = [token.content for token in parsed(card) if token.type == "fence"]
    ast.parse(loading)
    assert ast.literal_eval(re.search(r"prompt \+ (.*), return_tensors", prompting)[1]) == separator
