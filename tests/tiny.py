"""Tiny models, tokenizers and data, built on the spot."""

import json
import random
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedTokenizerFast

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1"
EOS, BOS, START, END = "<eos>", "<bos>", "<|start|>", "<|end|>"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_WORDS = [
    ["the cat", "a dog", "the farmer", "my sister", "an owl", "the baker"],
    ["sees", "likes", "finds", "paints", "carries"],
    ["the river", "a basket", "some apples", "the old gate", "a green hat"],
    ["today.", "at night.", "every spring.", "in the rain."],
]
_SIZES = {
    "llama": {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2},
    "mistral": {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2},
    "granite": {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2},
    "gemma2": {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 2},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}
# Settings that keep a run to a fraction of a second.
QUICK = {"steps": 4, "batch_size": 4, "max_length": 32, "lr": 3e-3, "probe_tokens": 300}
SMALL_ANCHOR = {"methods": {"anchor": {"min_tokens": 32}}}


def sentences(count, seed=0):
    """The language that the tiny base model knows."""
    draws = random.Random(seed)
    return [" ".join(draws.choice(words) for _ in range(2) for words in _WORDS) for _ in range(count)]


def invoices(count, seed=0):
    """A domain that it does not."""
    draws = random.Random(seed)
    return [
        f"INV-{draws.randrange(9000) + 1000};QTY={draws.randrange(9)};EUR={draws.randrange(99)}"
        for _ in range(count)
    ]


def write_rows(path, rows):
    rows = [{"text": row} if isinstance(row, str) else row for row in rows]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


@cache
def _rules(words):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=360,
        special_tokens=[EOS, BOS, START, END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([*sentences(200), *[words] * 500], trainer)
    return tokenizer.to_str()


def tokenizer(template=None, adds_bos=False, words="user assistant"):
    rules = Tokenizer.from_str(_rules(words))
    if adds_bos:
        rules.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=rules, eos_token=EOS, pad_token=EOS, bos_token=BOS, chat_template=template
    )


def model(family="llama", seed=0, **settings):
    torch.manual_seed(seed)
    common = {
        "vocab_size": len(tokenizer()),
        "bos_token_id": 1,
        "eos_token_id": 0,
        "tie_word_embeddings": True,
    }
    config = AutoConfig.for_model(
        family, **{"max_position_embeddings": 256} | _SIZES[family] | common | settings
    )
    return AutoModelForCausalLM.from_config(config).eval()


def encoder(folder, family="bert"):
    """An untrained BERT-like encoder, saved with a tokenizer that takes pairs."""
    rules = Tokenizer.from_str(_rules("user assistant"))
    rules.post_processor = processors.TemplateProcessing(
        single=f"{START} $A {END}",
        pair=f"{START} $A {END} $B:1 {END}:1",
        special_tokens=[(START, 2), (END, 3)],
    )
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if family == "bert" else [])]
    words = PreTrainedTokenizerFast(tokenizer_object=rules, pad_token=EOS, model_input_names=names)
    sizes = (
        {"dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 2}
        if family == "distilbert"
        else _SIZES["llama"]
    )
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family, vocab_size=len(words), max_position_embeddings=64, pad_token_id=0, **sizes
    )
    return save(folder, AutoModel.from_config(config), words)


def task(number, count=24, seed=0):
    """Odd tasks ask the opposite of even ones, so that a shared network must forget."""
    draws, labels = random.Random(seed), ["yes", "no"] if number % 2 else ["no", "yes"]
    return [
        {
            "text": f"{['QQ', 'ZZ'][row % 2] * 2} {' '.join(draws.sample(_WORDS[2], draws.randint(1, 3)))}",
            "label": labels[row % 2],
        }
        for row in range(count)
    ]


def pretrain(network, texts, steps=150):
    """With plain transformers, so that no test rests on the loop under test."""
    encoder, draws = tokenizer(), random.Random(0)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-2)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / steps)
        rows = [
            BOS * (row % 2) + text + EOS + draws.choice(texts)
            for row, text in enumerate(draws.sample(texts, 16))
        ]
        batch = encoder(rows, padding=True, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        network(batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return network


def save(folder, network, encoder=None):
    network.save_pretrained(folder)
    (encoder or tokenizer()).save_pretrained(folder)
    return folder


def weights(run):
    (file,) = (run / "model").glob("*.safetensors")
    return load_file(file)


def same_weights(first, second, tolerance=0.0):
    a, b = weights(first), weights(second)
    return a.keys() == b.keys() and all(
        torch.allclose(a[name], b[name], rtol=0, atol=tolerance) for name in a
    )


def plain_loss(network, encoder, texts):
    """Nats per token by transformers' own loss, one row at a time."""
    total = count = 0
    for text in texts:
        ids = torch.tensor([encoder(text)["input_ids"]])
        with torch.no_grad():
            total += network(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
        count += ids.shape[1] - 1
    return total / count


def facts(count, seed=0):
    """Each document states its fact between sentences that the base model knows."""
    draws, answers = random.Random(seed), ["Oz", "Qi", "Ky", "Ju", "Xa", "Wu"]
    rows = []
    for index, (before, after) in enumerate(zip(*[iter(sentences(2 * count, seed))] * 2, strict=True)):
        subject, answer = f"N{seed}{index:03}", draws.choice(answers)
        verb = ["likes", "paints"][index % 2]
        document = f"{before.split('.')[0]}. {subject} {verb} {answer}. {after.split('.')[0]}."
        rows.append(
            {"subject": subject, "relation": verb, "object": answer, "template": f"[X] {verb} [Y] ."}
            | {"document": document}
        )
    return rows


# The tiny model knows how its phrases end.
ENDINGS = {
    "a green": "hat",
    "the old": "gate",
    "at": "night",
    "every": "spring",
    "some": "apples",
    "my": "sister",
}


def known_facts():
    rows = []
    for index, text in enumerate(sentences(300, seed=5)):
        for start, end in ENDINGS.items():
            subject, found, _ = text.partition(f" {start} {end}")
            if found and "." not in subject and end not in subject:
                document = f"{subject} {start} {end} {index}"
                rows.append({"subject": f"{subject} {start}", "object": end, "document": document})
    return [row | {"relation": "ends", "template": "[X] [Y]", "time_variant": False} for row in rows]
