import tracemalloc
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from laplace_serve.service.monitoring.traffic import (
    MOST_SOURCES,
    ClassWindow,
    Counts,
    Histories,
    SourceHistory,
    Window,
)


def image(*reasons, class_index=0):
    fields = {"decision": "review" if reasons else "accept", "is_flagged": bool(reasons)}
    return SimpleNamespace(confidence=0.5, class_index=class_index, reasons=reasons, **fields)


def plotted(history, now):
    step, points = history.plot(now)
    return step, [(p.time.timestamp(), p.images, p.accepted, p.flags) for p in points]


DAY = 86400
USUAL, DARK = image(class_index=1), image("darker", class_index=500)


def test_figures_reach_back_a_week_or_to_the_last_change_and_the_plot_past_it():
    tracemalloc.start()
    history = SourceHistory()
    for now in [*range(0, 9 * DAY, 1800), *range(9 * DAY, 9 * DAY + 3600, 5)]:
        history.add(USUAL, "usual", now)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 75_000

    week = history.recent("usual", now)
    assert (week.since, week.counts.images) == (2 * DAY + 3600, 7 * 48 - 2 + 720)
    assert week.accepted == week.counts.classes[1] == 4 * week.counts.squared_confidence

    for _ in range(3):
        history.add(DARK, "changed", now)
    since, counts, accepted = history.recent("changed", now)
    assert (since, counts.images, counts.reasons, accepted) == (now, 3, {"darker": 3}, 0)
    assert history.recent("with a new head", now) is None
    step, points = plotted(history, now)
    assert (step, len(points)) == (3600, 168)
    assert points[-1] == (9 * DAY, 723, 720, 3)

    now += 8 * DAY
    assert (history.recent("changed", now), history.plot(now)[1]) == (None, [])


def test_a_young_source_is_plotted_in_fine_steps():
    history = SourceHistory()
    for now in (1, 2, 21):
        history.add(USUAL, None, now)
        history.add(DARK, None, now)
    assert plotted(history, now) == (5, [(0, 4, 2, 2), (20, 2, 1, 1)])


def test_endless_names_push_out_only_the_longest_silent():
    histories = Histories()
    for number in range(2 * MOST_SOURCES):
        histories.add(str(number), [USUAL], None, 0)
        histories.add("gate", [USUAL], None, 0)
    assert len(histories) == MOST_SOURCES
    assert histories["gate"].recent(None, 0).counts.images == 2 * MOST_SOURCES


def test_the_window_forgets_after_five_minutes():
    window = Window()
    for now in range(1000):
        window.add("gate", image("darker"), now)
        window.add("gate", image(), now)
    assert window.by_source(300, now) == {"gate": Counts(600, 300, 150, {"darker": 300}, {0: 600})}
    now += 299
    assert window.by_source(300, now) == {"gate": Counts(2, 1, 0.5, {"darker": 1}, {0: 2})}
    now += 1
    assert window.by_source(300, now) == {}


@pytest.mark.parametrize(
    ("seconds", "step"),
    [(1, 1), (300, 1), (301, 10), (3600, 10), (3601, 300), (86400, 300), (100_000, 21600)],
)
def test_a_window_holds_its_images_and_less_than_a_step_more(seconds, step):
    rng, now, sent = np.random.default_rng(0), 0, []
    window = Window()
    # Three days, with busy hours and silences. A new source comes each day.
    for gap in rng.choice([0, 1, 7, 200, 4000], 3000, p=[0.3, 0.4, 0.2, 0.08, 0.02]).tolist():
        now += gap
        source, reasons = str(rng.integers(now // 86400 + 1)), ["darker", "blank"][: gap % 3]
        window.add(source, image(*reasons), now)
        sent.append((now, source, reasons))
        if len(sent) % 100 == 0:
            expected, start = {}, (now - seconds + 1) // step * step
            for _, source, reasons in (each for each in sent if each[0] >= start):
                expected.setdefault(source, Counts())
                expected[source] += Counts(1, bool(reasons), 0.25, Counter(reasons), Counter([0]))
            assert window.by_source(seconds, now) == expected


def test_a_window_s_memory_is_bounded_for_each_source():
    sources = 100
    window = Window()
    tracemalloc.start()
    for now in [*range(0, 200_000, 100), *range(200_000, 204_000)]:
        window.add(str(now // 100 % sources), USUAL, now)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < sources * 85_000
    assert len(window.by_source(86400, now)) == sources


def test_a_thousand_classes_take_little_memory_and_old_images_leave():
    window = ClassWindow(1000)
    tracemalloc.start()
    for now in [*range(0, 90_000, 300), *range(90_000, 94_000)]:
        window.add(now % 1000, now)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 300_000
    assert window.counts(300, now).tolist() == [0] * 700 + [1] * 300
    assert window.counts(3600, now).sum() == 3700
    now += 310
    assert not window.counts(300, now).any()
