"""What a shadow that shares its network costs a server, as a ratio within one run."""

import json
import shutil
import signal
import statistics
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from os import killpg
from pathlib import Path
from urllib.request import urlopen

from laplace_serve.models.bundle.bundle import read_bundle, write_bundle
from laplace_serve.models.bundle.repository import release

from .arguments import parser_for, positive
from .contenders import CONNECTIONS
from .networks import NETWORKS, prepare
from .servers import running


def main() -> None:
    parser = parser_for("serving.shadow", __doc__)
    parser.add_argument("--network", choices=NETWORKS, default="resnet18")
    parser.add_argument("--seconds", type=positive(float), default=4, help="for each in each round")
    parser.add_argument("--rounds", type=positive(int), default=3, help="the median counts")
    arguments = parser.parse_args()
    network = prepare(arguments.network, arguments.data, arguments.cache)
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        bundle = read_bundle(shutil.copytree(network.bundle, work / "models/model/first"))
        other = bundle.manifest.model_copy(update={"provenance": {"for": "a shadow"}})
        write_bundle(replace(bundle, manifest=other), work / "candidate")
        release(work / "candidate", work / "models/model", share=0)

        serve = [str(Path(sys.executable).with_name("laplace-serve")), "serve", "--max-jobs=0"]
        plain, shadowed = (
            stack.enter_context(
                running(
                    network,
                    lambda port, f=folder: [*serve, str(f), f"--port={port}"],
                    "/v1/predict",
                )
            )
            for folder in (network.bundle, work / "models")
        )
        ratios = []
        for _ in range(arguments.rounds):
            rates = [
                each.measure(CONNECTIONS, arguments.seconds).rate for each in (plain, shadowed)
            ]
            print(f"{rates[0]:.1f} images a second alone, {rates[1]:.1f} with a shadow", flush=True)
            ratios.append(rates[1] / rates[0])
        killpg(shadowed.group, signal.SIGCONT)
        with urlopen(shadowed.url.replace("predict", "models/model/candidate")) as reply:
            report = json.load(reply)
    print(f"Ratio: {statistics.median(ratios):.3f} [{min(ratios):.3f}, {max(ratios):.3f}]")
    print(f"Compared: {report['images']} images; dropped: {report['dropped']}")


if __name__ == "__main__":
    main()
