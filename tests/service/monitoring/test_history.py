import tracemalloc
from types import SimpleNamespace

from laplace_serve.service.monitoring.drift_window import MOST_SOURCES, Histories, SourceHistory

DAY = 86400
USUAL = SimpleNamespace(decision="accept", confidence=0.5, class_index=1, is_flagged=False)
DARK = SimpleNamespace(
    decision="review", confidence=0.5, class_index=500, is_flagged=True, reasons=["darker"]
)


def test_figures_reach_back_a_week_or_to_the_last_change_and_the_plot_past_it():
    now = 0
    tracemalloc.start()
    history = SourceHistory(lambda: now)
    for now in [*range(0, 9 * DAY, 1800), *range(9 * DAY, 9 * DAY + 3600, 5)]:  # noqa: B007
        history.add([USUAL], "usual")
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 75_000

    week = history.recent("usual")
    assert (week.since, week.counts.images) == (2 * DAY + 3600, 7 * 48 - 2 + 720)
    assert week.accepted == week.counts.classes[1] == 4 * week.counts.squared_confidence

    history.add([DARK] * 3, "changed")
    since, counts, accepted = history.recent("changed")
    assert (since, counts.images, counts.reasons, accepted) == (now, 3, {"darker": 3}, 0)
    assert history.recent("with a new head") is None
    step, points = history.plot()
    assert (step, len(points)) == (3600, 168)
    assert points[-1] == (9 * DAY, 723, 720, 3)

    now += 8 * DAY
    assert (history.recent("changed"), history.plot()[1]) == (None, [])


def test_a_young_source_is_plotted_in_fine_steps():
    now = 0
    history = SourceHistory(lambda: now)
    for now in (1, 2, 21):  # noqa: B007
        history.add([USUAL, DARK], None)
    assert history.plot() == (5, [(0, 4, 2, 2), (20, 2, 1, 1)])


def test_endless_names_push_out_only_the_longest_silent():
    histories = Histories()
    for number in range(2 * MOST_SOURCES):
        histories.add(str(number), [USUAL], None)
        histories.add("gate", [USUAL], None)
    assert len(histories) == MOST_SOURCES
    assert histories["gate"].recent(None).counts.images == 2 * MOST_SOURCES
