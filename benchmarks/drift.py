"""False alerts and time to alert, on CIFAR-10: python -m benchmarks.drift DATA_FOLDER

Each simulated day calibrates the head again, on a new draw from 5,000 held-out images, and sends
it Poisson traffic from ten equal sources. The limit is the server's own function, and the timings
are read from the shipped Prometheus files. Needs the `torch` extra.
"""

import argparse
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml
from threadpoolctl import threadpool_limits

from laplace_serve.calibration_jobs.base.progress import log, progress
from laplace_serve.models.base.backbone import Bools, Floats, Ints
from laplace_serve.models.base.errors import LaplaceServeError
from laplace_serve.models.head.flag import is_flagged
from laplace_serve.service.monitoring.drift import flag_limit, rate_bound, source_shares
from laplace_serve.service.monitoring.traffic import WINDOW_SECONDS

from .uncertainty.workloads import RECIPES, SETTINGS, Workload, load_workload, score

VOLUMES = (200, 2_000, 20_000)  # requests a minute
SOURCES = 10
TEXTURE_SHARE = 0.2
DAY, TARGET_DELAY, LONGEST_DELAY = 86_400, 300, 1_800  # seconds


class Setup(NamedTuple):
    title: str
    calibration_images: int
    per_class: bool = False
    # Drawn with replacement, calibration and traffic share one population, as the flag assumes.
    # Disjoint parts of a small pool differ by chance: a real, if small, drift all day long.
    disjoint: bool = False


SETUPS = (
    Setup("2,000 images", 2000),
    Setup("500 images", 500),
    Setup("2,000, `--per-class`", 2000, per_class=True),
    Setup("2,000, disjoint", 2000, disjoint=True),
)


class Day(NamedTuple):
    """Images that are drawn at random from a set are flagged independently, at the set's rate."""

    bound: float
    clean_rate: float
    texture_rate: float


@dataclass(frozen=True)
class Schedule:
    """In seconds."""

    scrape: int
    evaluation: int
    pending: int

    @classmethod
    def shipped(cls) -> "Schedule":
        folder = Path(__file__).parents[1] / "docker" / "prometheus"
        config = yaml.safe_load((folder / "prometheus.yml").read_text())
        group = yaml.safe_load((folder / "rules.yml").read_text())["groups"][0]
        alert = next(rule for rule in group["rules"] if rule.get("alert") == "LaplaceServeDrift")
        texts = config["global"]["scrape_interval"], group["interval"], alert["for"]
        return cls(*(int(text[:-1]) * {"s": 1, "m": 60}[text[-1]] for text in texts))

    def windows(self, by_scrape: Ints) -> Ints:
        """Each evaluation's count. A window's first scrape is only its starting point."""
        totals, span = by_scrape.cumsum(axis=0), WINDOW_SECONDS // self.scrape - 1
        return (totals[span:] - totals[:-span])[:: self.evaluation // self.scrape]

    def firing(self, over: Bools) -> Bools:
        """For each evaluation, whether the limit has been passed for the whole `for` time."""
        firing = over.copy()
        for back in range(1, self.pending // self.evaluation + 1):
            firing[back:] &= over[:-back]
            firing[:back] = False
        return firing


def draw_day(work: Workload, setup: Setup, rng: np.random.Generator) -> Day:
    pool, settings = len(work.labels), SETTINGS.model_copy(update={"per_class": setup.per_class})
    drawn = rng.choice(pool, setup.calibration_images, replace=not setup.disjoint)
    head, rate = work.calibrate(drawn, settings).head, settings.false_flag_rate
    clean = is_flagged(score(head, work.pool).ood_p_value, rate)
    return Day(
        rate_bound(head.flag.reference.group_sizes, rate),
        float((np.delete(clean, drawn) if setup.disjoint else clean).mean()),
        float(is_flagged(score(head, work.ood["textures"]).ood_p_value, rate).mean()),
    )


def false_alerts(
    day: Day, volume: int, schedule: Schedule, rng: np.random.Generator
) -> tuple[bool, bool, bool]:
    """In a clean day: the model's alert, that or a source's, and any JSON verdict of drift."""
    scrapes = (DAY + WINDOW_SECONDS) // schedule.scrape - 1
    arrivals = rng.poisson(volume / 60 * schedule.scrape / SOURCES, (scrapes, SOURCES))
    images, flags = map(schedule.windows, (arrivals, rng.binomial(arrivals, day.clean_rate)))
    whole = flags.sum(axis=1) > flag_limit(images.sum(axis=1), day.bound)
    by_source = flags > flag_limit(images, day.bound, shares=source_shares(SOURCES))
    over = np.column_stack([whole, by_source])
    return bool(schedule.firing(whole).any()), bool(schedule.firing(over).any()), bool(over.any())


def time_to_alert(day: Day, volume: int, schedule: Schedule, rng: np.random.Generator) -> float:
    """Seconds from the first texture. Drift, scrapes and evaluations start at unrelated moments."""
    start = WINDOW_SECONDS + rng.uniform(0, schedule.evaluation)
    times = schedule.scrape * np.arange(1, (WINDOW_SECONDS + LONGEST_DELAY) // schedule.scrape + 1)
    share = TEXTURE_SHARE * np.clip((times - start) / schedule.scrape, 0, 1)
    arrivals = rng.poisson(volume / 60 * schedule.scrape, len(times))
    flagged = rng.binomial(arrivals, share * day.texture_rate + (1 - share) * day.clean_rate)
    over = schedule.windows(flagged) > flag_limit(schedule.windows(arrivals), day.bound)
    evaluations = WINDOW_SECONDS + schedule.evaluation * np.arange(len(over))
    delays = evaluations + rng.uniform(0, schedule.scrape) - start
    return float(delays[schedule.firing(over & (delays > 0))].min(initial=np.inf))


def table_row(setup: Setup, volume: int, alerts: Bools, delays: Floats) -> str:
    shares = [*(~alerts).mean(axis=0), (delays <= TARGET_DELAY).mean()]
    cells = [setup.title, f"{volume:,}", *(f"{share:.1%}" for share in shares)]
    return f"| {' | '.join(cells)} | {np.median(delays):.0f} s | {delays.max():.0f} s |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.drift", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with small/ and checkpoints/")
    parser.add_argument("--days", type=int, default=1000, help="for each row (%(default)s)")
    arguments = parser.parse_args()
    if arguments.days < 1:
        parser.error("--days must be at least 1")
    recipe = replace(RECIPES["resnet20"], ood={"textures": "small/textures.npz"}, noise_images=1)
    try:
        work = load_workload(recipe, arguments.data)
    except LaplaceServeError as error:
        raise SystemExit(str(error)) from None
    log.setLevel(logging.ERROR)
    threadpool_limits(1)
    schedule = Schedule.shipped()

    print(
        "| Calibration | Requests a minute | Quiet days: model | With sources | As JSON "
        "| Alert within 5 min | Median | Slowest |\n|---|" + "--:|" * 7
    )
    for seed, setup in enumerate(SETUPS):
        rng, days = np.random.default_rng(seed), []
        with progress(setup.title, arguments.days) as advance:
            for _ in range(arguments.days):
                days.append(draw_day(work, setup, rng))
                advance(1)
        for volume in VOLUMES:
            alerts = np.array([false_alerts(day, volume, schedule, rng) for day in days])
            delays = np.array([time_to_alert(day, volume, schedule, rng) for day in days])
            print(table_row(setup, volume, alerts, delays), flush=True)


if __name__ == "__main__":
    main()
