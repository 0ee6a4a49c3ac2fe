"""How the store's routes slow down as it fills: 10,000 images against 100, turn by turn.

python benchmarks/store.py BUNDLE

The client is in the server's process, so the times include it, and leave out waits for the disk.
"""

import io
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

from fastapi.testclient import TestClient
from PIL import Image

from laplace_serve.models import Predictor
from laplace_serve.models.results import make_id
from laplace_serve.service import create_app
from laplace_serve.service.monitoring.flagged.records import Change, Record, Selection, TrueLabel
from laplace_serve.service.monitoring.flagged.store import Limits, Store

SIZES, ROUNDS = (100, 10_000), 40


def fill(root: Path, predictor: Predictor, count: int) -> None:
    """Half are in the sample, of four sources, and a fifth of those are drawn and labelled."""
    Image.new("RGB", (32, 32)).save(file := io.BytesIO(), "PNG")
    result, store = predictor.predict(file.getvalue()), Store(root, Limits(2**30, count))
    start = datetime.now(UTC) - timedelta(seconds=count)
    for at in range(count):
        result["id"] = make_id(predictor.name, predictor.version, 0, 0.9)
        record = Record(
            time=start + timedelta(seconds=at),
            source=f"camera {at // 2 % 4}",
            suffix="png",
            kept_for=["sample" if at % 2 else "flagged"],
            result=result,
        )
        store.add(record, file.getvalue())
    drawn = store.hand_out(Selection.model_validate({"kept_for": "sample"}), "", count // 10)[0]
    label = TrueLabel(predictor.classes[0], 0, name_is_unique=True, code="0")
    store.set_labels([Change(entry.id, label) for entry in drawn])


def timed(seconds: list[float], request: Callable[[], Any]) -> Any:
    start = time.process_time()
    reply = request().raise_for_status()
    seconds.append(time.process_time() - start)
    return reply


def one_round(client: TestClient, seconds: defaultdict[str, list[float]]) -> None:
    draw = partial(client.post, "/v1/flagged/next?kept_for=sample")
    id = timed(seconds["The next image"], draw).json()["images"][0]["id"]
    timed(seconds["Its preview"], partial(client.get, f"/v1/flagged/{id}/preview"))
    body = {"id": id, "class_index": 0}
    timed(seconds["Its label"], partial(client.post, "/v1/feedback", json=body))
    for name, path in {
        "The summary": "/v1/flagged/summary?kept_for=sample",
        "A list of 20": "/v1/flagged?kept_for=any&limit=20",
        "The state": "/v1/flagged/state",
    }.items():
        timed(seconds[name], partial(client.get, path))


def main(bundle: Path) -> None:
    predictor = Predictor.load(bundle, device="cpu")
    seconds = {size: defaultdict[str, list[float]](list) for size in SIZES}
    with ExitStack() as stack:
        clients = {}
        for size in SIZES:
            root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            fill(root / "store", predictor, size)
            app = create_app(
                bundle, device="cpu", flagged_dir=root / "store", state_dir=root, log_level="error"
            )
            clients[size] = stack.enter_context(TestClient(app, base_url="http://localhost"))
            clients[size].get("/v1/flagged?limit=1")  # It waits until the store has been read.
        for _ in range(ROUNDS):
            for size, client in clients.items():
                one_round(client, seconds[size])
    print("| Median processor time | 100 images | 10,000 | Ratio |\n|---|--:|--:|--:|")
    for name in seconds[SIZES[0]]:
        few, many = (1000 * statistics.median(seconds[size][name]) for size in SIZES)
        print(f"| {name} | {few:.1f} ms | {many:.1f} ms | {many / few:.1f} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
