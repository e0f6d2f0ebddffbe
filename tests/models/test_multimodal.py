"""What goes in comes out whole, and adapters go to and from TRL."""

import json
import re

import families
import pytest
import tiny
import torch
from datasets import Dataset
from families import OTHER_TOWERS, ROWS
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer
from trl.trainer.utils import create_model_from_path

import keeptune
from keeptune.inputs.encode import Encoder
from keeptune.inputs.rows import Conversation
from keeptune.models.adapters import trainable
from keeptune.models.export import save_model
from keeptune.models.multimodal import auto_class, require_causal_on_text
from keeptune.models.placement import choose_placement
from keeptune.models.source import ModelSource

pytestmark = pytest.mark.usefixtures("no_charts")

CPU, IDS = choose_placement("cpu"), torch.arange(10, 30)[None]
TRAINING = {"method": "plain", "steps": 2, "batch_size": 2, "lr": 1e-2, "probe_tokens": 0}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Like the published checkpoints, it has a multi-token prediction head that transformers ignores."""
    folder = families.save("qwen3_5", tmp_path_factory.mktemp("qwen"))
    (folder / "LICENSE").write_text("Keep this.")
    head = {"mtp.fc.weight": torch.randn(32, 64).bfloat16()}
    save_file(families.tensors(folder) | head, folder / "model.safetensors", {"format": "pt"})
    return folder


def same_logits(first, second):
    with torch.no_grad():
        return torch.allclose(first(input_ids=IDS).logits, second(input_ids=IDS).logits, atol=1e-5)


def test_a_merged_model_keeps_the_tensors_that_transformers_ignores_and_the_processor(qwen, tmp_path):
    keeptune.tune(qwen, ROWS, tmp_path, lora=4, **TRAINING)
    old, new = families.tensors(qwen), families.tensors(tmp_path / "model")
    assert old.keys() == new.keys()
    assert all(
        torch.equal(old[name].float(), new[name].float()) for name in old if re.search("mtp|visual", name)
    )
    for name in families.PROCESSOR, "LICENSE":
        assert (tmp_path / "model" / name).read_text() == (qwen / name).read_text()
    assert "AutoModelForImageTextToText.from_pretrained" in (tmp_path / "model" / "README.md").read_text()


def test_an_export_that_lacks_a_tensor_is_an_error_and_leaves_nothing(qwen, tmp_path):
    source = ModelSource(qwen)
    model = source.load(CPU)
    del model.model.visual.merger
    with pytest.raises(keeptune.RunError, match=r"lacks what its base has \(model.visual.merger"):
        save_model(model, source.tokenizer, tmp_path / "model", None, None)
    assert not list(tmp_path.iterdir())


def test_a_stored_copy_of_a_tied_head_and_an_old_mask_are_not_carried(tmp_path):
    """GPT-2's published checkpoint has no prefix, and its masks. A stale head would untie the tuned one."""
    base = tiny.save(tmp_path / "base", tiny.model("gpt2"))
    whole = families.tensors(base)
    stored = {name.removeprefix("transformer."): tensor for name, tensor in whole.items()}
    stored |= {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "lm_head.weight": stored["wte.weight"].clone()}
    save_file(stored, base / "model.safetensors", {"format": "pt"})
    save_model(ModelSource(base).load(CPU), tiny.tokenizer(), tmp_path / "saved", None, None)
    assert families.tensors(tmp_path / "saved").keys() == whole.keys()


@pytest.mark.parametrize("rank", [0, 4])
def test_no_weight_of_another_tower_is_trained(rank):
    trained = [
        name
        for name, one in trainable(families.model("gemma3"), rank, 0).named_parameters()
        if one.requires_grad
    ]
    assert trained
    assert not [name for name in trained if OTHER_TOWERS.search(name)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llava_next", "phi4_multimodal", "qwen2_audio", "voxtral", "glm4v_moe"])
def test_other_architectures_load_whole_with_their_encoders_frozen(name):
    config = AutoConfig.for_model(name)
    with torch.device("meta"):
        model = trainable(auto_class(config).from_config(config), 0, 0)
    weights = dict(model.named_parameters())
    encoders = [
        one for path, one in weights.items() if re.search(r"_tower|visual|img_processor|\.encoder", path)
    ]
    assert encoders
    assert not any(weight.requires_grad for weight in encoders)
    assert all(weight.requires_grad for weight in model.get_decoder().layers.parameters())


def test_a_model_that_sees_later_tokens_or_needs_a_picture_is_refused():
    model = families.model("gemma3")
    require_causal_on_text(model, "it")
    with (
        model.lm_head.register_forward_pre_hook(lambda _, given: given[0] + given[0].mean(1, keepdim=True)),
        pytest.raises(keeptune.InputError, match="in both directions"),
    ):
        require_causal_on_text(model, "it")
    model.forward = lambda input_ids, attention_mask, pixel_values: None
    with pytest.raises(keeptune.InputError, match=r"cannot read text alone .*pixel_values"):
        require_causal_on_text(model, "it")


def test_a_template_that_only_the_processor_has_is_used_and_may_want_text_in_parts(tmp_path):
    template = families.save("smolvlm", tmp_path) / "chat_template.jinja"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    encoder = Encoder(ModelSource(tmp_path).tokenizer)
    row = encoder.conversation(Conversation.of("Where?", "Here."))
    assert encoder.decode(row.ids).startswith("<|im_start|>User: Where?<end_of_utterance>\nAssistant: Here.")
    trained = [token for token, has_loss in zip(row.ids, row.trained, strict=True) if has_loss]
    assert encoder.decode(trained) == " Here.<end_of_utterance>"


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "in_proj_qkv"]])
def test_an_adapter_of_the_language_model_alone_goes_on_the_whole(qwen, tmp_path, targets):
    alone = AutoModelForCausalLM.from_pretrained(qwen, dtype=torch.float32)
    config = LoraConfig(r=2, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
    tuned = get_peft_model(alone, config)
    tuned.save_pretrained(tmp_path)
    assert same_logits(ModelSource(tmp_path).load(CPU), tuned)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "gemma3", "qwen3_moe", "gpt_oss"])
def test_adapters_go_to_and_from_trl(name, tmp_path):
    base = families.save(name, tmp_path / "base")
    keeptune.tune(base, ROWS, tmp_path / "ours", lora=4, adapter=True, **TRAINING)
    theirs = PeftModel.from_pretrained(
        create_model_from_path(str(base), device_map=None), tmp_path / "ours" / "model", is_trainable=True
    )
    assert same_logits(ModelSource(tmp_path / "ours").load(CPU), theirs.eval())

    settings = SFTConfig(
        tmp_path / "trl",
        max_steps=2,
        learning_rate=1e-2,
        use_cpu=True,
        bf16=False,
        report_to=[],
        save_strategy="no",
    )
    trainer = SFTTrainer(
        str(base),
        settings,
        train_dataset=Dataset.from_dict({"text": tiny.sentences(4)}),
        processing_class=ModelSource(base).tokenizer,
        peft_config=LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    trainer.save_model()
    ours = ModelSource(tmp_path / "trl").load(CPU)
    assert same_logits(ours, trainer.model.eval())
    assert not same_logits(ours, families.plainly_loaded(base))


def test_an_adapter_on_a_bf16_base_is_merged_in_the_precision_of_the_export(base, tmp_path):
    start = ModelSource(base).load(CPU, torch.bfloat16)
    model = trainable(start, 4, 0)
    layer = model.get_base_model().model.layers[0].mlp.up_proj
    layer.lora_B["default"].weight.data.normal_(std=1e-3)
    update = 2 * layer.lora_B["default"].weight @ layer.lora_A["default"].weight
    save_model(model, tiny.tokenizer(), tmp_path / "model", torch.float32, None)
    frozen = start.model.layers[0].mlp.up_proj.weight
    saved = families.tensors(tmp_path / "model")["model.layers.0.mlp.up_proj.weight"]
    assert frozen.dtype == torch.bfloat16
    assert (saved - frozen - update).norm() < 1e-4 * update.norm()
