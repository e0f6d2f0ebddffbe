"""Each fast path against the slow one, or against plain transformers."""

import math
import random
from dataclasses import replace

import pytest
import tiny
import torch
from scipy import stats
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from keeptune.inputs.batch import collate, joined
from keeptune.inputs.encode import Tokens, document
from keeptune.models import cpu_matmul, losses, tree
from keeptune.models.adapters import trainable
from keeptune.models.generate import Recording, draw_tokens, generate
from keeptune.models.losses import soft_losses, top_tokens, with_soft_targets
from keeptune.models.objectives import CausalLM, summed_loss
from keeptune.models.placement import choose_placement
from keeptune.setup.run import guarded

SLOW = CausalLM(choose_placement("cpu"), 512)


def rows():
    """With a masked prompt and uneven weights."""
    prompted = Tokens(list(range(50, 62)), [index > 4 for index in range(12)])
    batch = collate([document(list(range(5, 25))), prompted, document([9, 8, 7])])
    return batch.with_weights(batch.weights * torch.linspace(0.5, 2, 20))


def loss_and_gradients(objective, model, batch=None):
    model.zero_grad()
    loss = summed_loss(objective, model, batch or rows())
    (3 * loss).backward()
    return loss.detach(), [weight.grad for weight in model.parameters() if weight.requires_grad]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(losses, "_LOGITS_AT_ONCE", {"cpu": 1})
    monkeypatch.setattr(losses, "_FEWEST_POSITIONS", 8)


@pytest.mark.parametrize("loss", ["cross-entropy", "kl"])
@pytest.mark.parametrize("kind", ["tied", "biased", "lora", "checkpointed", "sliding window"])
def test_all_fast_paths_together_give_the_slow_loss_and_gradients(small_chunks, kind, loss):
    if kind == "sliding window":
        base = tiny.model("mistral", sliding_window=7, num_key_value_heads=1)
    else:
        base = tiny.model(tie_word_embeddings=kind != "biased")
    if kind == "biased":
        base.lm_head = nn.Linear(32, base.config.vocab_size)
    fast = SLOW.fitted(base)
    assert fast.selects and fast.packs and fast.fuses and fast.in_blocks == (kind != "sliding window")
    model = trainable(base, 4 * (kind == "lora"), 0).train()
    if kind == "checkpointed":
        model.activation_checkpointing_enable({"use_reentrant": False})
    batch = rows()
    if loss == "kl":
        teacher = SLOW.logits(tiny.model(seed=1), batch).detach() * 5
        teacher[:, 3] = -math.inf
        batch = joined([batch, with_soft_targets(batch, top_tokens(teacher))])
    torch.testing.assert_close(
        loss_and_gradients(fast, model, batch),
        loss_and_gradients(SLOW, model, batch),
        atol=1e-4,
        rtol=1e-4,
    )


def test_in_bf16_the_fused_gradient_is_the_slow_one_up_to_rounding(small_chunks):
    slow, model = CausalLM(choose_placement("cpu", "bf16"), 512), tiny.model()
    fast = slow.fitted(model)
    assert fast.fuses
    got, expected = (
        torch.cat([one.flatten() for one in loss_and_gradients(way, model)[1]]) for way in (fast, slow)
    )
    assert got.dtype == torch.float32
    assert (got - expected).norm() < 0.02 * expected.norm()


def test_the_fused_loss_keeps_no_logits(small_chunks):
    model = tiny.model()

    def logits_kept(objective):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda one: shapes.append(one.shape) or one, lambda one: one
        ):
            summed_loss(objective, model, rows())
        return (rows().weights.count_nonzero(), model.config.vocab_size) in shapes

    assert logits_kept(SLOW)
    assert not logits_kept(SLOW.fitted(model))


@pytest.mark.parametrize(("family", "settings"), [("gemma2", {}), ("granite", {"logits_scaling": 1.001})])
def test_a_model_that_changes_its_logits_after_the_head_is_not_fused(family, settings):
    objective = SLOW.fitted(tiny.model(family, **settings))
    assert objective.selects and not objective.fuses


def test_a_head_with_trained_token_rows_is_not_passed_over():
    base = tiny.model()
    model = trainable(base, 4, 0, tokens=[7, 8])
    torch.testing.assert_close(
        loss_and_gradients(SLOW.fitted(base), model), loss_and_gradients(SLOW, model), atol=1e-4, rtol=1e-4
    )


def test_attention_by_row_does_less_work():
    model = tiny.model()
    fast = SLOW.fitted(model)

    def work(objective):
        with (
            FlopCounterMode(display=False) as counter,
            nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
        ):
            objective.logits(model, collate([document(list(range(5, 45))), document(list(range(50, 100)))]))
        return counter.get_flop_counts()["Global"][torch.ops.aten.bmm]

    assert work(fast) / work(replace(fast, in_blocks=False)) == pytest.approx(
        (40**2 + 50**2) / 90**2, abs=0.01
    )


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05)])
def test_many_short_rows_share_blocks_and_stay_apart(precision, tolerance):
    model, slow = tiny.model(), CausalLM(choose_placement("cpu", precision), 512)
    fast, batch = slow.fitted(model), collate([document(list(range(row, row + 7))) for row in range(5, 17)])
    assert fast.in_blocks
    torch.testing.assert_close(fast.logits(model, batch), slow.logits(model, batch), atol=tolerance, rtol=0)


def test_tokens_are_drawn_with_their_probabilities():
    probabilities = torch.tensor([0.3, 0.0, 0.02, 0.08, 0.1, 0.25, 0.25])  # 7 leaves part of 3² empty
    noise = torch.rand(20_000, 2, 3, generator=torch.Generator().manual_seed(0))
    counts = torch.bincount(draw_tokens(probabilities.log().expand(20_000, -1), noise)[:, 0])
    assert (len(counts), counts[1]) == (7, 0)
    possible = probabilities > 0
    expected = functional.normalize(probabilities[possible].double(), p=1, dim=0) * 20_000
    assert stats.chisquare(counts[possible], expected).pvalue > 0.01


def test_greedy_continuations_are_those_of_transformers():
    model, prompts = tiny.model(initializer_range=0.5), [[5, 6, 7], [9]]
    expected = [
        model.generate(torch.tensor([ids]), max_new_tokens=6, eos_token_id=-1)[0, len(ids) :].tolist()
        for ids in prompts
    ]
    assert generate(model, SLOW, prompts, 6) == expected


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom", "mamba", "mistral"])
def test_a_shared_start_and_rows_that_leave_change_no_continuation(family):
    model = tiny.model(
        family,
        initializer_range=0.5,
        **({"sliding_window": 7, "num_key_value_heads": 1} if family == "mistral" else {}),
    )
    prompts = [
        [*range(20, 32), *range(40 + row, 40 + row + extra)] for row, extra in enumerate([1, 15, 4, 0])
    ]
    limits, shapes = [2, 9, 5, 12], []
    expected = [
        model.generate(torch.tensor([ids]), max_new_tokens=limit, eos_token_id=-1)[0, len(ids) :].tolist()
        for ids, limit in zip(prompts, limits, strict=True)
    ]
    fast = replace(SLOW, micro_batch_tokens=20).fitted(model)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape))
    got = generate(model, fast, prompts, 12, done=lambda row, new: len(new) == limits[row])
    assert got == expected
    if family == "llama":
        assert shapes == [
            (1, 29),
            *[(4, 1)] * 2,
            *[(3, 1)] * 3,
            *[(2, 1)] * 4,
            *[(1, 1)] * 3,
        ]


def alike_rows():
    start = list(range(50, 70))
    ends = [[5, 6, 7], [5, 6, 8, 9], [10], [5, 6, 7]]
    rows = [Tokens(start + end, [index > 15 for index in range(20 + len(end))]) for end in ends]
    return collate([*rows, document([9, 8, 7])])


@pytest.mark.parametrize("attention_kind", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_rows_that_begin_alike_are_read_once_with_the_same_loss_and_gradients(family, attention_kind):
    model, shapes = tiny.model(family, initializer_range=0.2), []
    model.set_attn_implementation(attention_kind)
    assert SLOW.fitted(model).in_blocks == (attention_kind == "sdpa")
    fast, expected = SLOW.fitted(model), loss_and_gradients(SLOW, model, batch=alike_rows())
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape))
    got = loss_and_gradients(fast, model, batch=alike_rows())
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-4)
    assert shapes == [(1, 20 + 6 + 3)]
    assert [len(part) for part in replace(SLOW, micro_batch_tokens=30).fitted(model).split(alike_rows())] == [
        5
    ]


def test_no_row_of_a_tree_is_longer_than_a_sliding_window():
    model = tiny.model("mistral", sliding_window=22, num_key_value_heads=1, initializer_range=0.2)
    fast = SLOW.fitted(model)
    assert fast.reach == 22
    torch.testing.assert_close(fast.logits(model, alike_rows()), SLOW.logits(model, alike_rows()))


@pytest.mark.parametrize("recomputing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
def test_a_long_prefix_is_read_once_with_no_square_mask(recomputing):
    model, prefix = tiny.model(max_position_embeddings=1024).train(), [5 + at * at % 97 for at in range(700)]
    batch = collate([Tokens([*prefix, 100 + row, 7, 8], [False] * 701 + [True] * 2) for row in range(6)])
    fast = replace(SLOW, micro_batch_tokens=32, prefix_tokens=700).fitted(model)
    expected = loss_and_gradients(SLOW, model, batch)
    if recomputing:
        model.activation_checkpointing_enable(recomputing)
    assert (len(fast.split(batch)), len(replace(fast, prefix_tokens=0).split(batch))) == (1, 6)
    with torch.profiler.profile(profile_memory=True) as profile:
        got = loss_and_gradients(fast, model, batch)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 4 * 700**2 / 2
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_any_forest_of_rows_gives_each_rows_own_logits(seed):
    draws, model = random.Random(seed), tiny.model(initializer_range=0.2)
    starts = [draws.choices(range(5, 8), k=draws.choice([0, 2, 30])) for _ in range(3)]
    ends = [draws.choices(range(5, 8), k=draws.randint(2, 30)) for _ in range(12)]
    batch = collate([document(draws.choice(starts) + end) for end in ends])
    fast = replace(SLOW, micro_batch_tokens=60, prefix_tokens=20).fitted(model)
    parts = fast.split(batch)
    assert sorted(row for part in parts for row in part.row_ids.tolist()) == list(range(12))
    for part in parts:
        assert tree.size(part.rows()) <= 60 + 20
        torch.testing.assert_close(fast.logits(model, part), SLOW.logits(model, part), atol=1e-4, rtol=0)


def test_soft_targets_lump_the_rarest_tokens(monkeypatch):
    monkeypatch.setattr("keeptune.models.losses.TOP_TOKENS", 2)
    table, own = (
        top_tokens(torch.tensor([[0.1, 0.5, 0.1, 0.3]]).log()),
        torch.tensor([[0.4, 0.25, 0.1, 0.25]]),
    )
    expected = 0.5 * math.log(0.5 / 0.25) + 0.3 * math.log(0.3 / 0.25) + 0.2 * math.log(0.2 / 0.5)
    assert soft_losses(table, own.log() + 3).item() == pytest.approx(expected)


def test_samples_do_not_depend_on_how_many_fit_in_memory(monkeypatch):
    model, prompts = tiny.model(initializer_range=0.2), [[5 + row, 6, 7] for row in range(7)]
    together = generate(model, SLOW.fitted(model), prompts, [3, 6] * 3 + [2], seed=0)
    monkeypatch.setattr("keeptune.models.placement.Placement.free_bytes", lambda _: 40_000)
    widths = []
    model.lm_head.register_forward_pre_hook(lambda _, given: widths.append(len(given[0])))
    assert generate(model, SLOW, prompts, [3, 6] * 3 + [2], seed=0) == together
    assert max(widths) < 4


def test_a_frozen_head_takes_all_prompts_in_one_product():
    model = tiny.model().requires_grad_(False)
    with torch.profiler.profile(record_shapes=True) as profile:
        generate(model, SLOW, [[5, 6, 7], [9, 8, 7]], 1)
    by_head = {
        event.name
        for event in profile.events()
        if any(shape[-2:] == [32, model.config.vocab_size] for shape in event.input_shapes)
    }
    assert "aten::mm" in by_head and "aten::bmm" not in by_head


@pytest.fixture
def setting(monkeypatch):
    """As on a CPU that gains, whatever this one is."""
    monkeypatch.setattr(cpu_matmul, "_gains", lambda: True)
    yield torch.backends.mkldnn.matmul
    torch.backends.mkldnn.matmul.fp32_precision = "none"


def test_onednn_products_are_as_exact_as_fp32(setting):
    left, right = torch.randn(2, 300, 300, generator=torch.Generator().manual_seed(0))
    with cpu_matmul.onednn_matmul():
        quick = left @ right
    assert (quick - left.double() @ right.double()).abs().max() < 1e-3  # in bf16 it is 0.2


@pytest.mark.parametrize(("exact", "within"), [(True, "bf16"), (False, "none")])
def test_onednn_products_are_only_kept_if_exact_and_only_for_the_job(setting, monkeypatch, exact, within):
    monkeypatch.setattr(cpu_matmul, "_in_full_precision", lambda: exact)
    with cpu_matmul.onednn_matmul():
        with cpu_matmul.onednn_matmul():
            pass
        assert setting.fp32_precision == within
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize(("rows", "within"), [(100, "none"), (100_000, "bf16")])
def test_only_a_large_model_gets_onednn_products_and_only_in_a_job(setting, monkeypatch, rows, within):
    monkeypatch.setattr(cpu_matmul, "_in_full_precision", lambda: True)
    model = nn.Linear(512, rows, device="meta")
    with guarded():
        cpu_matmul.enable_onednn(model)
        assert setting.fp32_precision == within
    cpu_matmul.enable_onednn(model)
    assert setting.fp32_precision == "none"


def test_short_rows_beside_onednn_products_give_the_slow_gradients(setting):
    model, batch = tiny.model(), rows()
    weights, fast = list(model.parameters()), SLOW.fitted(model)
    expected = torch.autograd.grad(summed_loss(SLOW, model, batch), weights)
    with cpu_matmul.onednn_matmul():
        got = torch.autograd.grad(summed_loss(fast, model, batch), weights)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("length", "within"), [(20, "none"), (300, "bf16")])
def test_short_attention_is_left_to_mkl_forwards_and_backwards(setting, monkeypatch, length, within):
    seen = []

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(_, values):
            seen.append(setting.fp32_precision)
            return values + 1

        backward = forward

    monkeypatch.setattr(cpu_matmul, "scaled_dot_product_attention", Noting.apply)
    monkeypatch.setattr(cpu_matmul, "_in_full_precision", lambda: True)
    with cpu_matmul.onednn_matmul():
        query = Noting.apply(torch.ones(1, 1, length, 2, requires_grad=True))
        Noting.apply(cpu_matmul.attention(query)).sum().backward()
    assert seen == ["bf16", within, "bf16", "bf16", within, "bf16"]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("prompts", [[[5, 6, 7], [8, 9, 10]], [[5, 6, 7, 8, 9], [5, 6], [11, 12, 13]]])
def test_decoding_beside_onednn_products_gives_the_fused_attentions_predictions(monkeypatch, family, prompts):
    model = tiny.model(family)
    objective, expected, got = SLOW.fitted(model), Recording(1), Recording(1)
    with torch.no_grad():
        for weight in model.parameters():
            weight *= 4  # or attention would be about even, whatever its scores
    written = generate(model, objective, prompts, 6, recording=expected)
    monkeypatch.setattr(cpu_matmul, "decoding", cpu_matmul._Decoding)
    assert generate(model, objective, prompts, 6, recording=got) == written
    for row, tables in expected.tables.items():
        torch.testing.assert_close(torch.cat(got.tables[row])[:, 1], torch.cat(tables)[:, 1])


@pytest.mark.parametrize(
    ("queries", "options", "fused"),
    [
        (1, {"enable_gqa": True, "scale": 0.7}, False),
        (1, {"enable_gqa": True, "attn_mask": (torch.arange(18) % 4 > 0).view(2, 1, 1, 9)}, False),
        (1, {"enable_gqa": True, "attn_mask": torch.linspace(0, 9, 108).view(2, 6, 1, 9)}, True),
        (9, {"enable_gqa": True, "is_causal": True}, True),
    ],
)
def test_a_new_tokens_attention_equals_torchs(queries, options, fused):
    query, (key, value) = torch.randn(2, 6, queries, 8), torch.randn(2, 2, 3, 9, 8)
    expected = functional.scaled_dot_product_attention(query, key, value, **options)
    with torch.profiler.profile() as profile, cpu_matmul._Decoding():
        got = functional.scaled_dot_product_attention(query, key, value, **options)
    assert any("attention" in event.name for event in profile.events()) == fused
    torch.testing.assert_close(got, expected)


def test_a_new_tokens_attention_keeps_large_scores_apart_in_bf16():
    query, key, value = torch.randn(3, 2, 3, 9, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    given = query[:, :, :1], key + 20, value
    expected = functional.scaled_dot_product_attention(*(one.double() for one in given))
    with torch.autocast("cpu"), cpu_matmul._Decoding():
        for more in (), (None, 0.0):
            assert (functional.scaled_dot_product_attention(*given, *more) - expected).abs().max() < 0.02


def test_a_whole_pass_with_onednn_products_gives_the_slow_gradients(setting):
    model = tiny.model(hidden_size=128, intermediate_size=256)  # torch keeps smaller products for MKL
    loss, gradients = loss_and_gradients(SLOW, model)
    with cpu_matmul.onednn_matmul():
        quick = loss_and_gradients(SLOW.fitted(model), model)
    torch.testing.assert_close(quick, (loss, gradients), atol=1e-3, rtol=1e-4)


def test_products_that_round_are_noticed(monkeypatch):
    assert cpu_matmul._in_full_precision()
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda left, right: left.bfloat16().float().mm(right))
    assert not cpu_matmul._in_full_precision()


def test_the_users_own_precision_of_products_is_left(setting):
    setting.fp32_precision = "ieee"
    with cpu_matmul.onednn_matmul():
        assert setting.fp32_precision == "ieee"
    assert setting.fp32_precision == "ieee"


def test_a_tied_table_gets_one_gradient_of_its_size_and_no_more():
    model = tiny.model(tie_word_embeddings=True, vocab_size=4000)
    objective, size = SLOW.fitted(model), 4 * model.lm_head.weight.numel()
    with torch.profiler.profile(profile_memory=True) as profile:
        summed_loss(objective, model, rows()).backward()
    assert [event.self_cpu_memory_usage for event in profile.events()].count(size) == 1
