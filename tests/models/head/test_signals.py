import numpy as np
import pytest
from scipy.spatial.distance import cdist

from laplace_serve.models.base.backbone import Activations
from laplace_serve.models.base.choices import Signal
from laplace_serve.models.base.errors import SettingsError
from laplace_serve.models.head.flag import Gaussians
from laplace_serve.models.head.head import gather_evidence
from laplace_serve.models.head.sums import GaussianSum
from support.layers import World


def test_the_pooled_distance_is_mahalanobis_with_a_ridge():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(4000, 6)) @ rng.normal(size=(6, 6)) * np.arange(1, 7)
    total = GaussianSum(1, 6)
    for batch in np.split(points, 8):
        total.add(batch, np.zeros(500, int), np.ones(500))
    spreads = points.std(axis=0) + 0.1 * points.std(axis=0).mean()
    standard = (points - points.mean(axis=0)) / spreads
    covariance = np.cov(standard.T, bias=True)
    covariance += (0.05 + 0.5 * 6 / 4000) * np.trace(covariance) / 6 * np.eye(6)
    dense = cdist(standard[:20], np.zeros((1, 6)), "mahalanobis", VI=np.linalg.inv(covariance))
    np.testing.assert_allclose(total.pooled().distances(points[:20]), dense[:, 0], rtol=1e-4)


def test_a_class_with_no_image_gets_a_mean_on_its_bearing():
    total = GaussianSum(3, 3)
    total.add(np.array([[2.0, 0, 0], [-2, 0, 0]]), np.arange(2), np.ones(2))
    bearings = np.array([[1.0, 0, 0], [-1, 0, 0], [0, 1, 0]])
    np.testing.assert_allclose(total.by_class(bearings).means, 2 * bearings)


def test_boundary_is_the_mean_distance_to_the_decision_boundaries():
    world = World()
    head = world.fit(val_count=50).head
    activations, signals = world.draw(5)[0], head.flag.signals
    evidence = gather_evidence(head.layer, head.predictive, activations)
    values = signals.measure(["boundary"], evidence)[:, 0]
    weight = head.layer.weight
    for value, features, logits in zip(values, activations.features, evidence.logits, strict=True):
        top = logits.argmax()
        others = [c for c in range(4) if c != top]
        gaps = [(logits[top] - logits[c]) / np.linalg.norm(weight[top] - weight[c]) for c in others]
        radius = np.linalg.norm(features - signals.mean_features)
        assert value == pytest.approx(-np.mean(gaps) / radius, rel=1e-4)


def test_the_relative_distance_ignores_what_all_classes_find_equally_odd():
    world = World(spread=3)
    head = world.fit(ood_score="relative_mahalanobis").head
    (features, stages), labels = world.draw(500)
    between = features + (world.means[(labels + 1) % 4] - world.means[labels]) * 0.45

    def distances(rows):
        evidence = gather_evidence(head.layer, head.predictive, Activations(rows, stages))
        return head.flag.signals.measure(["mahalanobis", "relative_mahalanobis"], evidence)

    aside = features + 10 * np.linalg.svd(world.means)[2][-1]  # where no class lies
    usual, between, aside = (np.median(distances(x), axis=0) for x in (features, between, aside))
    assert aside[0] > between[0] > usual[0]
    assert between[1] > aside[1]


def test_both_distances_share_one_pass_over_the_classes(monkeypatch):
    world = World()
    head = world.fit(ood_score="relative_mahalanobis").head
    signals, names = head.flag.signals, ["mahalanobis", "relative_mahalanobis"]
    evidence = gather_evidence(head.layer, head.predictive, world.draw(20)[0])
    apart = np.hstack([signals.measure([name], evidence) for name in names])
    used, distances = [], Gaussians.distances
    monkeypatch.setattr(
        Gaussians, "distances", lambda self, *rest: used.append(self) or distances(self, *rest)
    )
    assert np.array_equal(signals.measure(names, evidence), apart)
    assert sum(each is signals.features for each in used) == 1


@pytest.mark.parametrize("name", [name for name in Signal.__args__ if name != "pixels"])
def test_each_signal_works_alone_at_the_promised_rate(name):
    world = World()
    head = world.fit(ood_score=name).head
    features, stages = world.draw(4000)[0]
    assert head.flag.names == (name,)
    assert 0.03 < np.mean(head.score(Activations(features, stages)).ood_p_value <= 0.05) < 0.07
    # Moved to where all logits are equal, with stages that no image has.
    undecided = features - head.layer.logits(features) @ np.linalg.pinv(head.layer.weight).T
    assert np.mean(head.score(Activations(undecided, stages - 20)).ood_p_value <= 0.05) > 0.1


def test_a_network_with_no_stages_is_flagged_by_the_other_signals(monkeypatch):
    world = World()
    draw = world.draw

    def without_stages(count):
        (features, stages), labels = draw(count)
        return Activations(features, stages[:, :0]), labels

    monkeypatch.setattr(world, "draw", without_stages)
    assert world.fit().head.flag.names == ("logit", "snr", "boundary", "mahalanobis")
    with pytest.raises(SettingsError, match="--ood-score peak needs a convolutional network"):
        world.fit(ood_score="peak")
