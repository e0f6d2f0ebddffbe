"""Exactly which tokens carry loss."""

import random

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import BOS, END, EOS, START, TEMPLATE
from tokenizers import Tokenizer, models, normalizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from keeptune import InputError
from keeptune.inputs import encode
from keeptune.inputs.batch import collate
from keeptune.inputs.chat import UnusableRow
from keeptune.inputs.encode import Encoder, document, windows
from keeptune.inputs.reader import Reader
from keeptune.inputs.rows import Choice, Cloze, Conversation, Labelled, Text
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
    assert seen_and_trained(encoder, reasoned)[1] == f"<think>hm</think>two{END}"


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


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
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


PARTS = st.lists(
    st.tuples(st.sampled_from(["cat", "東", "user", "<"]), st.booleans()), min_size=1, max_size=3
)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.lists(PARTS, min_size=1, max_size=3), st.sampled_from([None, TEMPLATE]))
def test_a_masked_turn_or_part_is_seen_and_carries_no_loss(answers, template):
    messages, expected, end = [], "", END if template else EOS
    for parts in [*answers, [("cat", True)]]:
        content = [{"type": "text", "text": f" {word}.", "train": marked} for word, marked in parts]
        messages += [{"role": "user", "content": "cat"}, {"role": "assistant", "content": content}]
        trained = "".join(f" {word}." for word, marked in parts if marked)
        expected += trained and trained + end
    (row,) = Reader([{"messages": messages}])
    encoder = Encoder(tiny.tokenizer(template))
    text, trained = seen_and_trained(encoder, row.content)
    assert trained.replace(" ", "") == expected.replace(" ", "")
    assert text == seen_and_trained(encoder, turns(*(turn["content"] for turn in row.content.messages)))[0]


@pytest.mark.parametrize("template", [None, TEMPLATE])
@pytest.mark.parametrize(
    ("parts", "expected"),
    [([("a dog ", False), ("sees", True)], " sees"), ([("a dog", True), (" sees", False)], "a dog")],
)
def test_a_space_between_parts_goes_with_the_word_after_it(template, parts, expected):
    content = [{"type": "thinking", "thinking": "the owl", "train": False}]
    content += [{"text": text, "train": marked} for text, marked in parts]
    (row,) = Reader([{"messages": [*turns("a").messages, {"role": "assistant", "content": content}]}])
    _, trained = seen_and_trained(Encoder(tiny.tokenizer(template)), row.content)
    assert trained.removesuffix(END).removesuffix(EOS).endswith(expected if template else expected.strip())
    assert "owl" not in trained and ("dog" in trained) == parts[0][1]


def test_a_row_is_rendered_as_often_however_many_turns_it_has(monkeypatch):
    encoder, rendered = Encoder(tiny.tokenizer(TEMPLATE)), []
    apply = encoder.tokenizer.apply_chat_template
    monkeypatch.setattr(
        encoder.tokenizer,
        "apply_chat_template",
        lambda turns, **more: rendered.append(len(turns)) or apply(turns, **more),
    )
    assert seen_and_trained(encoder, turns(*["a", "b"] * 200))[1] == f"b{END}" * 200
    assert rendered == [400, 400]


def test_a_row_sets_the_variables_of_the_template_and_not_the_template():
    encoder = Encoder(tiny.tokenizer("{{ mood }}" + TEMPLATE))
    assert (
        seen_and_trained(encoder, Conversation(turns("a", "b").messages, None, {"mood": "calm"}))[0][:4]
        == "calm"
    )
    with pytest.raises(UnusableRow, match="'chat_template' is not a variable"):
        encoder.conversation(Conversation(turns("a", "b").messages, None, {"chat_template": "x"}))


def spaced_tokenizer():
    """As Llama 2's: a space goes before every text, and no rule says where words part."""
    rules = Tokenizer(models.BPE(unk_token="?"))
    rules.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(vocab_size=90, special_tokens=[EOS, "?"], show_progress=False)
    rules.train_from_iterator([*tiny.sentences(50), "a" * 200], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=rules, eos_token=EOS)


@pytest.mark.parametrize("make", [lambda: tiny.tokenizer(adds_bos=True), spaced_tokenizer])
def test_a_long_text_gets_the_same_tokens_in_parts_as_whole(make, monkeypatch):
    monkeypatch.setattr(encode, "LONG", 400)
    monkeypatch.setattr(encode, "_OVERLAP", 120)
    tokenizer, draws = make(), random.Random(0)
    runs = [*tiny.sentences(20), "a" * 701, " " * 333, "東🙂" * 90, "\n\n", EOS]
    for _ in range(10):
        text = "".join(draws.choices(runs, k=60))
        whole = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        parts = list(encode.tokens_in_parts(tokenizer, text))
        assert len(parts) > 3
        assert [span for _, spans in parts for span in spans] == whole["offset_mapping"]
        assert Encoder(tokenizer).texts(["a", text]) == tokenizer(["a", text])["input_ids"]
