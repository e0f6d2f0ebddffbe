"""Adjusting the learning rate to the model: a trial of the default, and a higher one for new labels."""

import math
from itertools import chain, pairwise
from os.path import commonprefix

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from keeptune import processes, progress
from keeptune.inputs.batch import Batch
from keeptune.models.dpo import DPO, chosen_rows
from keeptune.models.modes import without_dropout
from keeptune.models.objectives import Objective, local_losses, total_loss
from keeptune.models.sharding import is_sharded, sliced_like
from keeptune.models.source import head_of
from keeptune.train.method import Method, Stage

_MOST_HALVINGS = 4
_PROMPT_TOKENS = 64  # of a row; the memory plan may have no room for the logits of a long prompt
_LR_TIMES_WIDTH = 4.0
_BIAS_LR = 0.25  # it starts 3 below the others


def checked_lr(model: nn.Module, stage: Stage, lr: float, labels: bool = False) -> float:
    """`lr`, or less if a trial step overshoots. With `labels`, the answers are a few labels."""
    # The step's own rows alone would favour memorising, and other rows alone a step too small to teach facts.
    objective, batches = stage.objective, [stage.batches(0), stage.batches(1)]
    if isinstance(objective, DPO):
        # A few pairs' loss would rise or fall by chance. Their many tokens show whether a step overshoots.
        objective, batches = objective.supervised(), [*map(chosen_rows, batches)]
    best = _tried(model, objective, batches, lr)
    if best < lr and labels:
        # One step only shifts the labels' odds, and soon overshoots on any model. The prompts' text shows
        # whether this model needs smaller steps.
        best = max(best, _tried(model, objective, _with_prompts(batches), lr))
    if best < lr:
        progress.note(f"A trial step at learning rate {lr:g} overshoots on this model, so it is lowered.")
    return float(f"{best:.1e}")


def _with_prompts(batches: list[Batch]) -> list[Batch]:
    """Each prompt's own text counts too: not a start or an end that another has, such as an instruction."""
    prompts = [[tuple(row.prompt) for row in batch.examples()] for batch in batches]
    distinct = set(chain(*prompts))
    starts, ends = _shared_starts(distinct), _shared_starts({one[::-1] for one in distinct})
    widened = [batch.with_weights(batch.weights.clone()) for batch in batches]
    for batch, own in zip(widened, prompts, strict=True):
        for row, prompt in enumerate(own):
            end = len(prompt) - ends[prompt[::-1]]
            # The weight of a token stands at the position before it.
            batch.weights[row, max(starts[prompt], end - _PROMPT_TOKENS, 1) - 1 : max(end - 1, 0)] = 1
    return widened


def _shared_starts(rows: set[tuple[int, ...]]) -> dict[tuple[int, ...], int]:
    """For each row, the most of its first tokens that another has."""
    found = dict.fromkeys(rows, 0)
    for pair in pairwise(sorted(rows)):
        found |= {row: max(found[row], len(commonprefix(pair))) for row in pair}
    return found


def _tried(model: nn.Module, objective: Objective, batches: list[Batch], lr: float) -> float:
    """Halve `lr` while that lowers the loss after one step. The weights are left exactly as they were.

    Adam's first step moves every weight by the learning rate, against the sign of its gradient.
    """
    with without_dropout(model.train()):  # activations are recomputed only in that mode
        for part in local_losses(objective, model, batches[0]):
            part.backward()
    model.eval()
    moves = []
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
        sign = (gradient if is_sharded(model) else processes.summed(gradient)).sign_()
        moves.append((weight, weight.detach().clone(), sign))
    model.zero_grad()

    @torch.no_grad()
    def move(size: float) -> None:
        for weight, start, sign in moves:
            weight.copy_(start - size * sign if size else start)

    def loss_at(size: float) -> float:
        move(size)
        loss = total_loss(model, objective, batches)
        return loss if math.isfinite(loss) else math.inf

    best, least = lr, loss_at(lr)
    for _ in range(_MOST_HALVINGS):
        # Two steps that both wreck the model rank by chance, so the larger must also beat no step.
        if (loss := loss_at(best / 2)) >= least and least <= loss_at(0):
            break
        best, least = best / 2, loss
    move(0)
    return best


class NewLabels(Method):
    """A higher learning rate for the new rows of a classifier's head. It is used when labels are added.

    At one that suits pretrained weights, a new label's logit needs thousands of steps to pass the old ones.
    The encoder learns to make the old ones unsure instead, which lowers the loss and gets no row right.
    """

    name = "new-labels"
    shardable = True

    def __init__(self, old: int, labels: int, lr: float) -> None:
        """The `old` labels come first. `lr` is the run's peak learning rate."""
        super().__init__()
        self._old, self._labels, self._lr = old, labels, lr

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        head = head_of(model, self._labels)
        self._factors: dict[Tensor, Tensor] = {}
        for weight in head.parameters():
            factors = torch.ones(weight.shape, device=weight.device)
            lr = _BIAS_LR if weight is head.bias else _LR_TIMES_WIDTH / head.in_features
            factors[self._old :] = max(1.0, lr / self._lr)
            self._factors[weight] = sliced_like(factors, weight)
        return model

    def before_step(self, step: int, optimizer: Optimizer) -> None:
        self._before = {weight: weight.detach().clone() for weight in self._factors}

    @torch.no_grad()
    def after_step(self, step: int, optimizer: Optimizer) -> None:
        for weight, before in self._before.items():
            weight.add_((weight - before) * (self._factors[weight] - 1))
