"""The out-of-distribution score: the sum of several signals' surprises, and its p-value."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...base.arrays import Floats, Ints
from ...base.choices import Signal
from .conformal import Reference
from .signals import Evidence, Signals
from .tails import Tails


class FlagScores(NamedTuple):
    score: Floats  # (n,)
    p_value: Floats  # (n,)
    surprises: Floats  # (n, signals): −log of each signal's own p-value


@dataclass(frozen=True)
class Fusion:
    weights: Floats  # (signals,)
    allowances: Floats  # (signals,): the surprise that does not count

    def scores(self, surprises: Floats) -> Floats:
        return (np.maximum(surprises - self.allowances, 0) * self.weights).sum(axis=1)


@dataclass(frozen=True)
class Flag:
    names: tuple[Signal, ...]
    signals: Signals
    tails: Tails
    fusion: Fusion
    reference: Reference

    def judge(self, evidence: Evidence, predicted: Ints) -> FlagScores:
        return self.judge_values(self.signals.measure(self.names, evidence), predicted)

    def judge_values(self, values: Floats, predicted: Ints) -> FlagScores:
        surprises = self.tails.surprises(values)
        score = self.fusion.scores(surprises)
        return FlagScores(score, self.reference.p_values(score, predicted), surprises)
