"""Ordinary fine-tuning with no protection: the baseline of every other method."""

from keeptune.train.method import Method


class Plain(Method):
    name = "plain"
    shardable = True
    exempt = frozenset({"zero strength", "some strength"})
