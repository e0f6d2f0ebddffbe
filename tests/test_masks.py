"""Exactly which tokens carry loss."""

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import BOS, END, EOS, START, TEMPLATE
from transformers import AutoTokenizer

from keeptune import InputError
from keeptune.inputs.batch import collate
from keeptune.inputs.chat import UnusableRow
from keeptune.inputs.encode import Encoder, document
from keeptune.inputs.rows import Choice, Cloze, Conversation, Labelled, Text
from keeptune.inputs.windows import windows
from keeptune.measure.scoring import pieces

THINKING = (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content or '' }}</think>{% endif %}"
    "{{ m.content | trim }}<|end|>\n{% endfor %}"
)
NEXT_TURN_ENDS_IT = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{% endfor %}"


def turns(*texts):
    return Conversation(
        [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    )


def seen_and_trained(encoder, content):
    tokens = encoder.for_training(content)
    trained = [token for token, marked in zip(tokens.ids, tokens.trained, strict=True) if marked]
    return encoder.decode(tokens.ids), encoder.decode(trained)


@pytest.mark.parametrize("template", [None, TEMPLATE])
def test_each_row_keeps_its_end_token_no_padding_has_loss_and_bos_occurs_once(template):
    encoder = Encoder(tiny.tokenizer(template, adds_bos=True))
    batch = collate([encoder.conversation(turns("well?", answer)) for answer in ("yes", "no, not today")])
    end = END if template else EOS
    for row, answer in enumerate(["yes", "no, not today"]):
        assert encoder.decode(batch.targets[row][batch.weights[row] > 0].tolist()) == answer + end
        assert batch.inputs["input_ids"][row].tolist().count(1) == 1


def test_a_prompt_that_repeats_the_answer_does_not_mislead():
    encoder = Encoder(tiny.tokenizer(TEMPLATE))
    _, trained = seen_and_trained(encoder, turns("say amber", "amber", "amber again, user", "user"))
    assert trained == f"amber{END}user{END}"


def test_an_empty_think_block_is_shown_and_carries_no_loss():
    encoder = Encoder(tiny.tokenizer(THINKING))
    text, trained = seen_and_trained(encoder, turns("a", " one ", "b", "two"))
    assert "<think></think>two" in text
    assert trained == f"one{END}two{END}"
    reasoned = turns("a", "two")
    reasoned.messages[1]["reasoning_content"] = "hm"
    assert seen_and_trained(encoder, reasoned)[1] == f"hm</think>two{END}"


def test_a_terminator_that_belongs_to_the_next_turn_carries_loss():
    encoder = Encoder(tiny.tokenizer(NEXT_TURN_ENDS_IT))
    assert seen_and_trained(encoder, turns("a", "one", "b", "two"))[1] == f"one{START}two{EOS}"


@pytest.mark.parametrize("template", [None, TEMPLATE])
def test_tools_are_written_out_where_the_template_would_drop_them(template):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    messages = turns("sum?", "", "1", "It is 1.").messages
    messages[1]["tool_calls"], messages[2]["role"] = [call], "tool"
    tools = [{"type": "function", "function": {"name": "add", "description": "Adds."}}]
    text, trained = seen_and_trained(Encoder(tiny.tokenizer(template)), Conversation(messages, tools))
    end = END if template else EOS
    assert trained == f'<tool_call>{{"name": "add", "arguments": {{"a": 1}}}}</tool_call>{end}It is 1.{end}'
    assert "Adds." in text


def test_a_template_that_knows_tool_calls_renders_them_itself():
    template = TEMPLATE.replace(
        "{{ m.content }}", "{{ m.content }}{% for c in m.tool_calls %}CALL {{ c.function.name }}{% endfor %}"
    )
    conversation = turns("sum?", "")
    conversation.messages[1]["tool_calls"] = [
        {"type": "function", "function": {"name": "add", "arguments": {}}}
    ]
    assert seen_and_trained(Encoder(tiny.tokenizer(template)), conversation)[1] == f"CALL add{END}"


def test_the_system_prompt_goes_where_a_row_has_none():
    encoder = Encoder(tiny.tokenizer(TEMPLATE), system="Be brief.")
    assert seen_and_trained(encoder, turns("a", "b"))[0].startswith(f"{BOS}{START}system\nBe brief.{END}")
    own = Conversation([{"role": "system", "content": "Mine."}, *turns("a", "b").messages])
    assert "brief" not in seen_and_trained(encoder, own)[0]
    assert "Be brief." in encoder.question("a")


def test_a_template_that_refuses_a_system_turn_says_so():
    template = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + TEMPLATE
    )
    with pytest.raises(InputError, match=r"--system.*No system role"):
        Encoder(tiny.tokenizer(template), system="Be brief.")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (Text("the cat"), (f"{BOS}the cat{EOS}", f"the cat{EOS}")),
        (Text(f"{BOS}the cat{EOS}"), (f"{BOS}the cat{EOS}", f"the cat{EOS}")),
        (turns("Who?", "the cat"), (f"{BOS}Who?\nthe cat{EOS}", f"the cat{EOS}")),
        (Cloze("I saw the", "cat"), (f"{BOS}I saw the cat", " cat")),
        (Choice("Q:", ["dog", "cat"], 1), (f"{BOS}Q: cat", " cat")),
        (Labelled("fine", "good", "food"), (f"{BOS}fine\n\nfood\ngood{EOS}", f"good{EOS}")),
    ],
)
def test_every_kind_of_row_without_a_template(content, expected):
    assert seen_and_trained(Encoder(tiny.tokenizer(adds_bos=True)), content) == expected


@pytest.mark.real_model
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@pytest.mark.parametrize("pair", [("Answer: ", "Paris"), ("un", "likely"), ("日本の首都は", "東京です")])
def test_the_boundary_is_exact_with_a_real_tokenizer(name, pair):
    tokenizer = AutoTokenizer.from_pretrained(name)
    encoder = Encoder(tokenizer, separator="")
    text, trained = seen_and_trained(encoder, turns(*pair))
    assert trained == pair[1] + tokenizer.eos_token
    if tokenizer.chat_template:
        assert text == tokenizer.apply_chat_template(turns(*pair).messages, tokenize=False)
    else:
        assert text == "".join(pair) + tokenizer.eos_token


WORDS = st.lists(
    st.sampled_from(["the cat", "assistant", "user", " ", "\n", "é", "東", "🙂", "{{", "<"]),
    min_size=1,
    max_size=5,
)
TEXTS = WORDS.map("".join)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3),
    st.sampled_from([None, TEMPLATE]),
    st.booleans(),
)
def test_loss_falls_on_the_answers_and_their_end_tokens_only(pairs, template, adds_bos):
    encoder = Encoder(tiny.tokenizer(template, adds_bos))
    conversation = turns(*(text for pair in pairs for text in pair))
    text, trained = seen_and_trained(encoder, conversation)
    assert trained == "".join(answer + (END if template else EOS) for _, answer in pairs)
    assert "".join(pieces(encoder.conversation(conversation).ids, encoder)) == text


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(2, 70), st.integers(4, 20), st.sampled_from([[], [1]]))
def test_windows_make_each_token_a_target_exactly_once(length, max_length, prefix):
    ids = [*prefix, *range(10, 10 + length)]
    parts = windows(document(ids), max_length, prefix)
    assert [
        token for part in parts for token, marked in zip(part.ids, part.trained, strict=True) if marked
    ] == ids[1:]
    assert all(
        len(part) <= max_length and part.ids[: len(prefix)] == prefix and any(part.trained) for part in parts
    )


@pytest.mark.parametrize(
    ("turn", "reason"),
    [
        ({"role": "system", "content": "Be brief."}, "leaves out system turns"),
        ({"role": "tool", "content": "42"}, "leaves out tool turns"),
        ({"role": "assistant", "content": "So.", "reasoning_content": "Hm."}, "cuts out its reasoning"),
    ],
)
def test_what_a_template_drops_is_not_dropped_silently(turn, reason):
    template = TEMPLATE.replace("in messages", "in messages if m.role in ['user', 'assistant']")
    encoder = Encoder(tiny.tokenizer(template.replace("m.content", "m.content.split('</think>')[-1]")))
    with pytest.raises(UnusableRow, match=reason):
        encoder.conversation(Conversation([*turns("a", "b", "c").messages, turn]))
