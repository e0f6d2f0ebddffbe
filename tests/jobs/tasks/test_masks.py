import math

import pytest
import tiny
import torch
from torch.nn import functional

from keeptune.inputs.rows import Labelled
from keeptune.jobs.tasks.methods.masks import annealed, compensation
from keeptune.jobs.tasks.plugin import DynamicRouter, Plugin, TransferRouter, squash
from keeptune.jobs.tasks.records import Design


def test_squash_annealing_and_compensation_by_worked_numbers():
    assert squash(torch.tensor([3.0, 4.0])).tolist() == pytest.approx([15 / 26, 20 / 26])
    assert [annealed(step, 3, 4.0) for step in range(4)] == [0.25, 2.125, 4, 0.25]
    assert annealed(0, 1, 400.0) == 400
    assert compensation(torch.tensor([0.5]), 2.0, 4.0).item() == pytest.approx(
        2 * (math.cosh(1) + 1) / (math.cosh(0.5) + 1)
    )
    assert compensation(torch.tensor([6.0]), 400.0, 400.0).isfinite()


@pytest.mark.parametrize(("sharpness", "computed"), [(1.0, 200), (100.0, 128), (400.0, 96)])
def test_passing_over_shut_units_changes_no_output_and_no_gradient(sharpness, computed):
    torch.manual_seed(0)
    plugin, rows = Plugin(16, Design(encoder="adapter", width=200, masks=True)), torch.randn(3, 5, 16)
    plugin.add_task()
    plugin.sharpness, embedding = sharpness, plugin.hidden[0]
    embedding.data = torch.linspace(-1.5, 0.7, 200)[torch.randperm(200)]
    plugin.down.weight.data.normal_()
    assert len(plugin._live_units()) == computed

    def figures(output):
        own, *others = torch.autograd.grad(output.square().sum(), [embedding, *plugin.up.parameters()])
        return output, own * compensation(embedding, sharpness, 400.0), *others

    inner, outer = plugin.soft_masks()
    whole = rows + outer * plugin.down(inner * plugin.up(rows).relu()).relu()
    for got, wanted in zip(figures(plugin(rows, 0, None)), figures(whole), strict=True):
        assert (got - wanted).abs().max() < 1e-4 * wanted.abs().max()


def test_transfer_routing_equals_its_definition_by_plain_convolutions():
    torch.manual_seed(0)
    router, votes = TransferRouter(32, gated=True).eval(), torch.randn(1, 12, 6, 9)
    router.gate.bias.data.zero_()

    def convolved(bank, source, size, before):
        return functional.conv1d(
            functional.pad(source.T, (before, size - 1)), bank.weight.view(-1, 9, size), bank.bias
        )

    sizes = list(zip(router.summarise, router.compare, (3, 4, 5), strict=True))
    summary = torch.cat(
        [convolved(bank, votes[0, -1], size, size - 2).relu().amax(1) for bank, _, size in sizes]
    )
    likeness = torch.stack(
        [
            torch.cat(
                [
                    (convolved(bank, source, size, 0) + router.offset(summary)[:, None]).relu().amax(1)
                    for _, bank, size in sizes
                ]
            )
            for source in votes[0]
        ]
    )
    router.gate.bias.data[0] -= (router.gate(likeness) @ torch.tensor([1.0, -1.0])).quantile(0.5).item()
    gates = (router.gate(likeness).argmax(1) == 0).float()
    result, got = router(votes, torch.ones(1, 6, dtype=torch.bool))
    assert got[0].tolist() == gates.tolist()
    assert gates.sum() == 6
    assert torch.allclose(
        result[0], (gates[:, None, None] * router.weigh(likeness)[:, None] * votes[0]).sum(0), atol=1e-5
    )
    router.train()(votes, torch.ones(1, 6, dtype=torch.bool))[0].sum().backward()
    assert router.gate.weight.grad.any()


def test_dynamic_routing_favours_the_sources_that_agree():
    votes = torch.ones(1, 3, 2, 9)
    votes[0, 2] *= -1
    (shares,) = DynamicRouter()(votes, None)[1]
    assert shares.sum() == pytest.approx(1)
    assert shares[0] == shares[1] > 10 * shares[2] > 0


@pytest.mark.parametrize(
    ("method", "family"), [("paper", "bert"), ("b-cl", "roberta"), ("ctr-strict", "distilbert")]
)
def test_a_rows_answer_depends_on_that_row_alone(trained, task, tmp_path, method, family):
    trainer = trained(method, tasks=2, epochs=1, batch_size=8, encoder=tiny.encoder(tmp_path, family))
    assert len(trainer.model.plugins) == 4
    for plugin in trainer.model.plugins:  # so that a fault in sharing would be large
        for expansion in plugin.sharing.expansions:
            expansion.weight.data *= 30
    rows = [Labelled("a", ""), *task(1).test[:5], Labelled("the cat", "", "sees a dog")]
    together = trainer.logits("t1", rows)
    assert torch.equal(trainer.logits("t1", rows), together)
    assert torch.allclose(trainer.logits("t1", rows[::-1]).flip(0), together, atol=1e-5)
    assert torch.allclose(torch.cat([trainer.logits("t1", [row]) for row in rows]), together, atol=1e-5)


def test_adding_a_task_changes_nothing_and_training_it_spares_claimed_weights(trained, task):
    trainer, rows = trained("paper", weight_decay=0.5), task(0).test
    logits, (plugin, *_) = trainer.logits("t0", rows), trainer.model.plugins
    hidden, output = plugin.claimed([0])
    up, down = plugin.up.weight.clone(), plugin.down.weight.clone()
    assert len(plugin.sharing.capsules) == 1
    record = trainer.learn([task(1)])
    assert 0 < hidden.sum() < len(hidden)
    assert torch.equal(plugin.up.weight[hidden], up[hidden])
    assert torch.equal(plugin.down.weight[output][:, hidden], down[output][:, hidden])
    assert (plugin.up.weight[~hidden] != up[~hidden]).all()
    assert record.free < trainer.records[0].free < 1
    # The shared parts have moved, and so faithful CTR can forget.
    assert not torch.equal(moved := trainer.logits("t0", rows), logits)
    trainer.model.add_task(["a", "b"])
    assert torch.equal(trainer.logits("t0", rows), moved)


@pytest.mark.parametrize("method", ["paper", "b-cl"])
def test_all_that_an_old_task_uses_moves_at_the_shared_rate(trained, task, method):
    def drift(rate):
        trainer, rows = trained(method, own={"shared_rate": rate}, lr=1e-3, epochs=1), task(0).test
        logits = trainer.logits("t0", rows)
        trainer.learn([task(1)])
        return float((trainer.logits("t0", rows) - logits).abs().max())

    assert 0 == drift(0) < drift(0.05) < drift(1) / 5


@pytest.mark.parametrize("method", ["ctr-strict", "hat", "hat@frozen"])
def test_old_logits_never_change_even_when_the_plug_ins_grow(trained, task, method):
    trainer, rows = (
        trained(method, own={"share": 0.6, "mask_rate": 0}, epochs=4, warm_heads=False),
        task(0).test,
    )
    logits, record = trainer.logits("t0", rows), trainer.learn([task(1)])
    assert (record.grew, trainer.model.design.width) == (True, 64)
    assert torch.equal(trainer.logits("t0", rows), logits)
    assert [trainer.score(task(number)).accuracy for number in (0, 1)] == [1, 1]


def test_the_sparsity_term_leaves_more_units_free(trained):
    free = [trained("hat", own={"sparsity": weight, "share": 0.5}).records[0].free for weight in (0, 100)]
    assert free[1] > free[0] + 0.05


def test_the_ablations_remove_their_parts(trained):
    brief = {"epochs": 1, "batch_size": 16}
    assert trained("paper", own={"routing": "none"}, **brief).model.plugins[0].sharing is None
    assert trained("paper", own={"masks": False}, **brief).records[0].free is None
    assert trained("paper", tasks=2, own={"gate": False}, **brief).records[1].draws_on == {"t0": 1}
