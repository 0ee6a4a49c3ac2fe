import re
import sys
from pathlib import Path

import pytest

from support.command import flags, run
from support.server import running_server

SENDER = Path(__file__).parents[2] / "docker" / "send_traffic.py"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("demo")


@pytest.fixture(scope="module")
def first_run(folder):
    return run("demo", "--no-serve", cwd=folder)


def test_the_demo_trains_fits_and_flags_what_is_not_a_digit(first_run):
    shown = first_run.stdout
    rows = {line.split()[0]: line.split() for line in shown.splitlines() if line.strip()}
    assert float(rows["after"][1].rstrip("%")) > 93
    assert (rows["digit.png"][4], rows["noise.png"][4]) == ("no", "yes")
    assert shown.rstrip().endswith("laplace-serve serve laplace-demo/bundle")


def test_noise_gets_a_low_confidence_and_dark_digits_their_reason_and_estimate(first_run):
    rows = {line.split()[0]: line.split() for line in first_run.stdout.splitlines() if line.strip()}
    assert (rows["digit.png"][5], rows["noise.png"][5]) == ("accept", "review")
    assert float(rows["noise.png"][3].rstrip("%")) < 40
    assert "darker" in rows["darkened"]
    clean, dark = (int(rows[name][-5].rstrip("%")) for name in ("digits", "darkened"))
    assert dark < 80 < 90 < clean
    low, high, true = map(int, re.findall(r"(\d+)%", " ".join(rows["darkened"][-4:])))
    assert low <= true <= high < 90
    assert rows["letter.png"][6].startswith("unfamiliar_content")


def test_the_guard_stops_the_askew_camera_and_labels_repair_it(first_run):
    def row(name):
        pattern = rf"^{name} +\d+ +(\d+)% +(\d+) of \d+ +(\d+) of (\d+)"
        return map(int, re.search(pattern, first_run.stdout, re.M).groups())

    [(stop, when)] = re.findall(r"After (\d+) (.*) images, the guard stops", first_run.stdout)
    assert (when, int(stop) < 100) == ("askew", True)
    before, unguarded, guarded, _ = row("askew")
    assert guarded <= 2 < unguarded
    assert "the camera is trusted again" in first_run.stdout
    after, _, wrong, accepted = row("askew, updated")
    assert after > before + 10
    assert accepted > 200
    assert wrong <= 0.05 * accepted


def test_a_second_run_shows_the_same_without_training(first_run, folder):
    again = run("demo", "--no-serve", cwd=folder)
    assert again.stdout == first_run.stdout
    assert "Training" in first_run.stderr
    assert "Training" not in again.stderr


@pytest.mark.usefixtures("first_run")
def test_the_traffic_sender_makes_one_camera_drift_but_not_at_first(folder):
    demo = folder / "laplace-demo"
    with running_server(demo / "bundle") as server:
        options = {"url": server.url, "per_second": 300, "clean_seconds": 1, "drift_seconds": 1}
        shown = run(SENDER, demo / "test.npz", *flags(options), command=sys.executable).stdout
        flagged = [
            server.metric("laplace_serve_ood_flags_total", source=f"camera-{number}")
            for number in (1, 2, 3)
        ]
        states = [server.metric("laplace_serve_guard_state", source=f"camera-{n}") for n in "123"]
    assert states == [0, 0, 1]
    assert shown.rstrip().endswith("stopped by the guard: camera-3")
    clean, _, drift = shown.splitlines()
    assert int(clean.split()[1]) < 30 < 80 < int(drift.split()[1])
    assert max(flagged[:2]) < 25 < 80 < flagged[2]
