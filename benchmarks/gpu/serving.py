"""Time `serve`, under a load from several light processes."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np

from laplace_serve.models.base.machine import available_cpus

from ..light_client import Plan, send_load
from ..serving.load import Load
from ..serving.networks import Network
from ..serving.servers import Server, running
from ..serving.together import together
from ..serving.usage import Usage, measure_usage
from .options import Options

_CPUS_A_CLIENT = 4
_ONE_CLIENT_SHARE = 0.25  # of the seconds under load


class Served(NamedTuple):
    usage: Usage
    one_client: float  # the median, in seconds
    start_seconds: float


def time_serve(command: Sequence[str], network: Network, options: Options) -> Served:
    """`command` lacks only the address."""
    with running(
        network,
        lambda port: [*command, "--state-dir=state", "--host=127.0.0.1", f"--port={port}"],
        "/v1/predict",
        on_gpu=options.on_gpu,
    ) as server:
        plan = _plan(server, options.connections, options.load_seconds)
        usage = measure_usage(server, partial(_load, plan))
        with server.awake():
            alone = send_load(_plan(server, 1, options.load_seconds * _ONE_CLIENT_SHARE)).latencies
    return Served(usage, float(np.median(alone)) if alone else np.nan, server.start_seconds)


def _plan(server: Server, connections: int, seconds: float) -> Plan:
    images = [(file.read_bytes(), label) for file, label in server.network.labels.items()]
    return Plan(urlsplit(server.url).port, images, connections, seconds)


def _load(plan: Plan) -> Load:
    clients = min(max(available_cpus() // _CPUS_A_CLIENT, 1), plan.connections)
    shares = [
        plan._replace(images=plan.images[number::clients], connections=plan.connections // clients)
        for number in range(min(clients, len(plan.images)))
    ]
    latencies = np.concatenate([tally.latencies for tally in together(send_load, shares)])
    return Load(len(latencies) / plan.seconds, latencies)
