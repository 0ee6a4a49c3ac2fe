"""The out-of-distribution score: the sum of several signals' surprises, and its p-value."""

from dataclasses import dataclass
from typing import NamedTuple

from ..arrays import Floats, Ints
from ..choices import Signal
from .conformal import Reference
from .signals import Evidence, Signals
from .tails import Tails


class Verdict(NamedTuple):
    score: Floats  # (n,)
    p_value: Floats  # (n,)
    surprises: Floats  # (n, signals): −log of each signal's own p-value


@dataclass(frozen=True)
class Flag:
    names: tuple[Signal, ...]
    signals: Signals
    tails: Tails
    reference: Reference

    def judge(self, evidence: Evidence, predicted: Ints) -> Verdict:
        return self.judge_values(self.signals.measure(self.names, evidence), predicted)

    def judge_values(self, values: Floats, predicted: Ints) -> Verdict:
        surprises = self.tails.surprises(values)
        score = surprises.sum(axis=1)
        return Verdict(score, self.reference.p_values(score, predicted), surprises)
