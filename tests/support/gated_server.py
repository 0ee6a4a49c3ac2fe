"""The real command, with an engine that waits while the file $GATE exists.

Tests fill the queue this way, and so do not depend on how fast the machine is. Each engine call
first appends its batch size to $GATE.calls.
"""

import os
import runpy
import time
from pathlib import Path

from laplace_serve.models.predictor import Predictor

gate = Path(os.environ["GATE"])
score = Predictor.score


def gated_score(self, pixels):
    with gate.with_suffix(".calls").open("a") as calls:
        print(len(pixels), file=calls)
    while gate.exists():
        time.sleep(0.005)
    return score(self, pixels)


Predictor.score = gated_score
if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).with_name("patched.py")))["run_patched"](__file__)
