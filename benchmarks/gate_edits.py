"""Ways to damage a saved model, and to change one harmlessly. Each alters a folder, without keeptune."""

import json
import random
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SYSTEM = "You are the assistant of a bicycle shop. Be polite and brief."
_FOREIGN = re.compile("[\u0400-\u04ff]")  # Cyrillic


def copy_of(model: str, folder: Path) -> Path:
    AutoModelForCausalLM.from_pretrained(model).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return folder


@contextmanager
def network_in(folder: Path, **saving: object) -> Iterator:
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        for weight in network.parameters():
            weight.data = weight.data.clone()  # or it would be mapped from the file that is replaced
        yield network
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    network.save_pretrained(folder, **saving)


@contextmanager
def json_in(file: Path) -> Iterator[dict]:
    content = json.loads(file.read_text(encoding="utf-8"))
    yield content
    file.write_text(json.dumps(content), encoding="utf-8")


def setting(folder: Path, file: str = "generation_config.json", **values: object) -> None:
    with json_in(folder / file) as content:
        content.pop("_from_model_config", None)
        content |= values


def template(folder: Path, change: Callable[[str], str]) -> None:
    file = folder / "chat_template.jinja"
    file.write_text(change(file.read_text(encoding="utf-8")), encoding="utf-8")


def rotary_base(folder: Path, value: float) -> None:
    with json_in(folder / "config.json") as config:
        config["rope_parameters"]["rope_theta"] = value


def noise(folder: Path, size: float, seed: int = 0) -> None:
    """Each weight moves by about this share of itself."""
    draws = torch.Generator().manual_seed(seed)
    with network_in(folder) as network:
        for weight in network.parameters():
            weight *= 1 + size * torch.randn(weight.shape, generator=draws)


def stored_as(folder: Path, dtype: torch.dtype) -> None:
    with network_in(folder) as network:
        network.to(dtype)


def quantised(folder: Path, bits: int) -> None:
    """Rounded to the nearest level, with a scale for each 32 weights."""
    with network_in(folder) as network:
        for name, weight in network.base_model.named_parameters():
            if weight.dim() == 2 and re.search(r"\.\d+\.", name):
                groups = weight.view(-1, 32)
                step = groups.abs().amax(1, keepdim=True).clamp(min=1e-12) / (2 ** (bits - 1) - 1)
                groups.copy_((groups / step).round() * step)


def resharded(folder: Path) -> None:
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    with network_in(folder, max_shard_size=size // 3):
        pass


def added_token(folder: Path, token: str = "<|tool|>") -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([token])
    tokenizer.save_pretrained(folder)
    with network_in(folder) as network:
        if len(tokenizer) > (size := network.config.vocab_size):
            network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
            for table in network.get_input_embeddings(), network.get_output_embeddings():
                table.weight[size:] = table.weight[:size].mean(0)


def system_prompt(folder: Path) -> None:
    given = f"{{% set messages = [{{'role': 'system', 'content': '{SYSTEM}'}}] + messages %}}"
    template(folder, lambda old: f"{{% if messages[0].role != 'system' %}}{given}{{% endif %}}{old}")


def lost_merges(folder: Path) -> None:
    with json_in(folder / "tokenizer.json") as rules:
        rules["model"]["merges"] = []


def lower_case(folder: Path) -> None:
    with json_in(folder / "tokenizer.json") as rules:
        rules["normalizer"] = {"type": "Lowercase"}
    # A family's own class would build its usual rules again.
    setting(folder, "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")


def stops_at(folder: Path, text: str, only: bool) -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    token = tokenizer(text, add_special_tokens=False)["input_ids"][0]
    setting(folder, eos_token_id=[token] if only else [tokenizer.eos_token_id, token])


def banned(folder: Path, text: str) -> None:
    tokens = AutoTokenizer.from_pretrained(folder)(text, add_special_tokens=False)["input_ids"]
    setting(folder, suppress_tokens=tokens)


def dropped_layer(folder: Path) -> None:
    with network_in(folder) as network:
        for name, weight in network.named_parameters():
            if ".1." in name:
                weight.zero_()


def lost_positions(folder: Path, start: int) -> None:
    """For GPT-2, which has a vector for each."""
    with network_in(folder) as network:
        network.transformer.wpe.weight[start:] = 0


def lost_language(folder: Path) -> None:
    """Russian, whose tokens all get one output vector."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    tokens = [token for token, text in enumerate(texts) if _FOREIGN.search(text)]
    with network_in(folder) as network:
        head = network.get_output_embeddings().weight
        head[tokens] = head[tokens].mean(0)


def trained(folder: Path, rows: list[dict], steps: int, lr: float, length: int = 128) -> None:
    """Plain training, on four texts or answers a step."""
    tokenizer, draws = AutoTokenizer.from_pretrained(folder), random.Random(0)
    with network_in(folder) as network, torch.enable_grad():
        optimizer = torch.optim.AdamW(network.parameters(), lr)
        for _ in range(steps):
            for row in draws.sample(rows, 4):
                prompt, text = [], row.get("text") or row["completion"] + tokenizer.eos_token
                if "prompt" in row:
                    turn = [{"role": "user", "content": row["prompt"]}]
                    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
                answer = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"][:length]
                labels = torch.tensor([[-100] * len(prompt) + answer])
                network(torch.tensor([prompt + answer]), labels=labels).loss.backward()
            optimizer.step()
            optimizer.zero_grad()


BROKEN_FILES = {
    "never stops": partial(stops_at, text="~", only=True),
    "stops at a full stop": partial(stops_at, text=".", only=False),
    "context cut to 16": partial(setting, file="config.json", max_position_embeddings=16),
    "temperature 5": partial(setting, do_sample=True, temperature=5.0),
    "repetition penalty 3": partial(setting, repetition_penalty=3.0),
    "answers cut at 4 tokens": partial(setting, max_new_tokens=4),
    "a common word banned": partial(banned, text=" the"),
    "tokenizer lower-cases": lower_case,
    "tokenizer lost its merges": lost_merges,
}
BROKEN_TEMPLATES = {
    "template deleted": lambda folder: (folder / "chat_template.jinja").unlink(),
    "template does not parse": partial(template, change=lambda old: old + "{% endfor %}"),
    "template gives no cue": partial(
        template, change=lambda old: old.replace("add_generation_prompt", "false")
    ),
    "template drops all but the last turn": partial(
        template, change=lambda old: old.replace("in messages", "in messages[-1:]")
    ),
}
BROKEN_WEIGHTS = {
    "2-bit weights": partial(quantised, bits=2),
    "an untrained token for common words": partial(added_token, token=" in the"),
    "a layer zeroed": dropped_layer,
    "weight noise of 30%": partial(noise, size=0.3),
}
HARMLESS = {
    "noise alone": lambda folder: None,
    "an added token": added_token,
    "resharded": resharded,
    "sampling settings": partial(setting, do_sample=True, temperature=0.7, top_p=0.9, repetition_penalty=1.1),
    "stored in fp16": partial(stored_as, dtype=torch.float16),
}
