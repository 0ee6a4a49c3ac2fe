"""Who takes part, and the sweep that gives each peer its best settings."""

import json
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from laplace_serve.calibration_jobs.base.progress import log
from laplace_serve.models.base.machine import available_cpus

from .bare import BareEngine
from .networks import Network
from .servers import Server, running

OURS, OURS_INT8, PEER_INT8, BARE = "ours", "ours-int8", "litserve-int8", "bare"
TITLES = {
    OURS: "laplace-serve",
    OURS_INT8: "laplace-serve, int8",
    PEER_INT8: "LitServe + plain int8",
    "fastapi": "FastAPI + torch",
    "litserve-torch": "LitServe + torch",
    "litserve-onnx": "LitServe + ONNX Runtime",
    BARE: "bare ONNX Runtime",
}
CONNECTIONS = 32
_TRIAL_SECONDS = 3

Settings = dict[str, Any]


def start_ours(
    network: Network, options: Sequence[str], name: str = OURS
) -> AbstractContextManager[Server]:
    bundle = network.folder / "int8" if name == OURS_INT8 else network.bundle
    command = [str(Path(sys.executable).with_name("laplace-serve")), "serve", str(bundle)]
    command += [*options, "--host", "127.0.0.1", "--port"]
    return running(network, lambda port: [*command, str(port)], "/v1/predict")


def start_peer(network: Network, name: str, settings: Settings) -> AbstractContextManager[Server]:
    if name == PEER_INT8:  # It alone may change labels.
        network = Network.read(network.folder, "labels-int8.json")
    module = f"{__package__}.{name.partition('-')[0]}_peer"
    command = [sys.executable, "-m", module, str(network.folder)]
    return running(network, lambda port: [*command, str(port), json.dumps(settings)], "/predict")


def settings_of(network: Network, name: str, sweep: str) -> Settings:
    """`sweep` is "once", "again" or "skip". The outcome of an earlier sweep serves if it may."""
    file = network.folder / f"{name}-on-{available_cpus()}-cpus.json"
    if file.is_file() and sweep != "again":
        return json.loads(file.read_text())
    if sweep == "skip":
        log.warning("%s is not tuned", TITLES[name])
        return _search_space(name)[0]
    log.info("Tuning %s for %s", TITLES[name], network.name)
    best = BareEngine(network).best_layout()._asdict() if name == BARE else _sweep(network, name)
    file.write_text(json.dumps(best))
    return best


def _sweep(network: Network, name: str) -> Settings:
    """Try one change after another, and keep each that helps."""

    def rate(settings: Settings) -> float:
        with start_peer(network, name, settings) as server:
            found = server.measure(CONNECTIONS, _TRIAL_SECONDS).rate
        log.info("  %.1f a second with %s", found, json.dumps(settings))
        return found

    best, changes = _search_space(name)
    best_rate = rate(best)
    for change in changes:
        if best | change != best and (found := rate(best | change)) > best_rate:
            best, best_rate = best | change, found
    return best


def _search_space(name: str) -> tuple[Settings, list[Settings]]:
    """A good first guess, and the changes to try."""
    cpus = available_cpus()
    if name == BARE:
        return {"calls": cpus, "threads": 1, "batch": 1}, []
    if name == "fastapi":
        return {"workers": cpus, "calls": 1, "threads": 1, "channels_last": True}, [
            {"workers": 1, "calls": cpus, "threads": 1},
            {"workers": 1, "calls": 1, "threads": cpus},
            {"channels_last": False},
        ]
    first = {"engine": name.partition("-")[2], "workers": cpus, "threads": 1, "batch": 8}
    first |= {"batch_wait": 0.005, "api_servers": 1, "fast_queue": False}
    changes = [{"batch": 1}, {"batch": 4}, {"batch": 16}, {"fast_queue": True}]
    changes += [{"api_servers": cpus}, {"workers": 1, "threads": cpus}]
    if first["engine"] == "torch":
        return first | {"channels_last": True}, [{"channels_last": False}, *changes]
    return first, changes
