"""The scheduler with no transport, for what HTTP cannot ask of it."""

import asyncio
import copy
import threading
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from laplace_serve.models.base.errors import ImageError
from laplace_serve.models.images.memory import DEFAULT_BUDGET
from laplace_serve.models.images.preprocessing import Preprocessing
from laplace_serve.service.base.errors import ServiceError
from laplace_serve.service.inference.guards import Guards
from laplace_serve.service.inference.items import Item
from laplace_serve.service.inference.scheduler import Capacity, Scheduler
from laplace_serve.service.registry.health import Health


def one_worker(observers):
    return Scheduler(Capacity(1, 1, 4), 10**6, observers, DEFAULT_BUDGET, Health(), Guards(None))


def run(live, background=(), earlier_observers=()):
    """Queue (predictor, image) pairs before the one worker starts.

    Gives the outcomes, and the kinds of image in each engine call in order.
    """
    calls = []

    def observe(predictor, scored):
        calls.append([image.traffic for image in scored])

    async def main():
        observers = [*earlier_observers, observe]
        scheduler = one_worker(observers)
        later = [
            Item(*pair, f"job {index}", traffic="job") for index, pair in enumerate(background)
        ]
        sooner = [Item(*pair, f"live {index}") for index, pair in enumerate(live)]
        for items in filter(None, (later, sooner)):
            scheduler.submit(items)
        scheduler.start()
        try:
            async with asyncio.timeout(60):
                return [await item.outcome for item in sooner + later]
        finally:
            await scheduler.stop()

    return asyncio.run(main()), calls


def test_background_work_yields_to_live_work_that_came_later(predictor, images):
    _, calls = run([(predictor, images[0])] * 6, background=[(predictor, images[1])] * 6)
    order = [kind for call in calls for kind in call]
    assert order == ["live"] * 6 + ["job"] * 6
    assert max(map(len, calls)) <= 4


def test_no_reply_waits_for_a_shadow_that_is_in_the_engine(predictor, images, assert_answers):
    entered, may_leave = threading.Event(), threading.Event()

    def score(pixels):
        entered.set()
        may_leave.wait(60)
        return predictor.score(pixels)

    slow = copy.copy(predictor)
    slow.score = score

    async def main():
        scheduler = one_worker([])
        shadows = [Item(slow, image, None, traffic="shadow") for image in images[:3]]
        live = Item(predictor, images[0], "live")
        scheduler.start()
        try:
            async with asyncio.timeout(30):
                scheduler.submit(shadows)
                await asyncio.to_thread(entered.wait, 30)
                scheduler.submit([live])
                assert_answers(await live.outcome, images[0])
                assert not any(item.outcome.done() for item in shadows)
                may_leave.set()
                assert_answers(await shadows[2].outcome, images[2])
        finally:
            may_leave.set()
            await scheduler.stop()

    asyncio.run(main())


def test_a_shadow_on_trial_reuses_all_that_was_measured(
    predictor, images, assert_answers, monkeypatch
):
    rule, candidate = predictor.preprocessing, copy.copy(predictor)
    taught = rule.pixel_statistics(rule.prepare(images[1])[None])
    candidate.head, candidate.engine = replace(predictor.head, taught=taught), None
    measure = Mock(wraps=rule.pixel_statistics)
    monkeypatch.setattr(Preprocessing, "pixel_statistics", measure)

    async def main():
        scheduler, items = one_worker([]), [Item(predictor, image) for image in images[:3]]
        for item in items:
            item.shadow = Item(candidate, None, traffic="shadow", is_on_trial=True)
        scheduler.submit(items)
        scheduler.start()
        try:
            return [await asyncio.wait_for(item.shadow.outcome, 60) for item in items], items
        finally:
            await scheduler.stop()

    outcomes, items = asyncio.run(main())
    assert sum(len(call.args[0]) for call in measure.call_args_list) == 3
    assert [item.shadow.has_taught for item in items] == [False, True, False]
    for outcome, image in zip(outcomes, images, strict=False):
        assert_answers(outcome, image)


def test_pixels_score_as_their_image_and_bad_ones_are_refused(predictor, images, assert_answers):
    pixels = predictor.preprocessing.prepare(images[0])
    bad = [pixels * np.float32("nan"), pixels + np.float32("inf"), pixels[1:], pixels.astype(float)]
    (*refused, good), _ = run([(predictor, each) for each in [*bad, pixels]])
    assert_answers(good, images[0])
    assert all(isinstance(outcome, ImageError) for outcome in refused)
    assert "NaN" in str(refused[0])


def test_pixels_that_overflow_the_network_fail_alone(predictor, images, assert_answers):
    huge = np.full(predictor.preprocessing.shape, 3e38, np.float32)
    (refused, good), _ = run([(predictor, huge), (predictor, images[0])])
    assert "overflowed" in str(refused)
    assert_answers(good, images[0])


def test_a_lone_image_does_not_wait_for_company(predictor, images, assert_answers, monkeypatch):
    monkeypatch.setattr("laplace_serve.service.inference.scheduler._FILL_SECONDS", 3600)
    [outcome], _ = run([(predictor, images[0])])
    assert_answers(outcome, images[0])


def test_each_item_is_scored_by_its_own_predictor(predictor, images):
    other = copy.copy(predictor)
    other.version = "0123abcd"
    outcomes, _ = run([(each, images[0]) for each in [predictor, other] * 4])
    assert [outcome["version"] for outcome in outcomes] == [predictor.version, "0123abcd"] * 4


def test_an_image_that_breaks_the_engine_fails_alone(predictor, images, assert_answers):
    poison = np.full(predictor.preprocessing.shape, 777, np.float32)

    def score(pixels):
        if (pixels == 777).any():
            raise RuntimeError("a detail for the log")
        return predictor.score(pixels)

    fragile = copy.copy(predictor)
    fragile.score = score
    (before, broken, after), _ = run([(fragile, each) for each in (images[0], poison, images[1])])
    assert_answers(before, images[0])
    assert_answers(after, images[1])
    assert isinstance(broken, ServiceError)
    assert "detail" not in str(broken)


def test_an_observer_that_fails_costs_no_answer_and_no_other_observer(predictor, images, caplog):
    (outcome,), calls = run([(predictor, images[0])], earlier_observers=[lambda *_: 1 / 0])
    assert outcome["input"] == "live 0"
    assert calls == [["live"]]
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("step", ["_run_engine", "_score_shadows"])
def test_an_error_costs_neither_the_engine_nor_its_thread(predictor, images, monkeypatch, step):
    monkeypatch.setattr(Scheduler, step, lambda *_: 1 / 0)
    outcomes, _ = run([(predictor, images[0])] * 9)  # three batches or more
    assert [isinstance(each, ServiceError) for each in outcomes] == [step == "_run_engine"] * 9
