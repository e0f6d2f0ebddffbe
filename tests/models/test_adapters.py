import pytest
import torch
from peft.tuners.lora import Linear
from transformers import AutoModelForCausalLM

from keeptune.errors import InputError
from keeptune.models import adapters


@pytest.fixture
def adapted(base):
    model = adapters.trainable(AutoModelForCausalLM.from_pretrained(base), 4, seed=0)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.1, generator=torch.Generator().manual_seed(0))
    return model


def test_a_merge_that_loses_the_adapter_is_refused(monkeypatch, adapted):
    monkeypatch.setattr(Linear, "get_delta_weight", lambda layer, _: 0 * layer.base_layer.weight)
    with pytest.raises(InputError, match="changes its outputs"):
        adapters.merge(adapted, "under test")


def test_a_merge_is_not_refused_for_one_sensitive_position(adapted):
    calls = []

    def amplify(module, inputs, logits):
        calls.append(module)
        logits[:, 6] *= 1 + 0.01 * len(calls)

    adapted.get_output_embeddings().register_forward_hook(amplify)
    merged = adapters.merge(adapted, "under test")
    assert len(calls) == 2
    assert not any("lora" in name for name in merged.state_dict())
