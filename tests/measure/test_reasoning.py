"""Reasoning under real templates, whatever marks they have for it."""

import re

import families
import pytest

from keeptune.inputs.encode import Encoder
from keeptune.inputs.rows import Conversation
from keeptune.inputs.similarity import exchange
from keeptune.measure.answers import after_reasoning, measure_reasoning, without_reasoning

HARMONY = "<|channel|>final<|message|>Yes"
# By template: what must be in the prompt, an answer with reasoning, and one without.
ANSWERS = {
    "qwen3": ("", "<think>\nSo</think>Yes", "<think>\n\n</think>\n\nYes"),
    "qwen3_5_nothink": ("<think>\n$", "So</think>Yes", "\n</think>\n\nYes"),
    "olmo3_think": ("<think>$", "So</think>Yes", "</think>Yes"),
    "gptoss": ("", f"<|channel|>analysis<|message|>So<|end|><|start|>assistant{HARMONY}", HARMONY),
    "gemma4": (r"<\|think\|>", "<|channel>thought\nSo<channel|>Yes", "<|channel>thought\n<channel|>Yes"),
    "gemma4_v10": ("model\n$", "<|channel>thought\nSo<channel|>Yes", "Yes"),
    "mistral_medium_3_5": ('"high"', "[THINK]So[/THINK]Yes", "Yes"),
    "muse_glimmer": (
        "",
        " to=self<|message|>So<|eom|><|start|>assistant to=user<|message|>Yes",
        " to=user<|message|>Yes",
    ),
}


@pytest.mark.parametrize("template", ANSWERS)
def test_reasoning_is_turned_on_and_told_from_a_plain_answer(template, monkeypatch):
    encoder, (switch, *answers) = Encoder(families.tokenizer(template)), ANSWERS[template]

    def generate(model, objective, prompts, *_, **__):
        assert all(re.search(switch, encoder.decode(prompt)) for prompt in prompts)
        return [encoder.bare(answers[row % 2]) for row in range(len(prompts))]

    monkeypatch.setattr("keeptune.measure.answers.generate", generate)
    assert measure_reasoning(None, None, encoder, 4096, encoder) == [True, False] * 8
    assert [after_reasoning(encoder.decode_answer([], encoder.bare(one))).strip() for one in answers] == [
        "Yes"
    ] * 2


def test_the_task_is_scored_and_behaviour_is_asked_in_the_final_channel():
    encoder = Encoder(families.tokenizer("gptoss", "<|return|>"))
    turns = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "Yes", "reasoning_content": "So"},
    ]
    assert exchange(encoder.conversation(Conversation(turns)), encoder).answer == "<think>So</think>Yes"
    assert without_reasoning(encoder.question("?"), encoder).endswith("assistant<|channel|>final<|message|>")


@pytest.mark.slow
def test_every_template_that_speaks_of_reasoning_has_marks_and_no_other_does():
    for path in families.TEMPLATES.glob("*.jinja"):
        if not re.search(r"_training|_v\d+$", path.stem):
            speaks = re.search("think>|THINK|reasoning_content|thinking", path.read_text(encoding="utf-8"))
            assert bool(Encoder(families.tokenizer(path.stem)).template.reasoning) == bool(speaks), path.stem
