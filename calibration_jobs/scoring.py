"""`score`: from a bundle and images to a result file, on this machine or on a Ray cluster."""

from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..models.base.errors import DataError, SettingsError
from ..models.bundle.bundle import Bundle, read_bundle
from ..models.engines import Engine, open_engine
from ..models.engines.pipeline import Batching
from ..models.head.accuracy import AccuracyEstimator, Estimate
from ..models.head.guard import GuardedRun, Stop
from ..models.io.files import expanded
from ..models.io.stores import check_local
from ..models.io.writers import check_results_path, write_results
from ..models.predictor import TOP_K, Predictor
from ..models.results import Failure, Prediction, send_to_review
from .base.options import PathLike, head_name, public_job
from .base.progress import log, progress
from .cluster.connection import Cluster, check_reachable, connect
from .data.dataset import Dataset, Item
from .data.load import Data, open_data
from .sources.transforms import check_own_transforms

if TYPE_CHECKING:
    from .cluster.workers import ProcessShard, Shard

_LISTED = 10


@dataclass
class ScoreSummary:
    """What `score` found. `flagged` and `accepted` count images among those `scored`."""

    scored: int = 0
    flagged: int = 0
    failed: int = 0
    accepted: int | None = None  # None for a bundle with no --max-error
    estimated_accuracy: Estimate | None = None
    stops: list[Stop] = field(default_factory=list)  # where the guard found the images changed


@public_job
def score(
    bundle: PathLike,
    data: Data,
    *,
    out: PathLike,
    top_k: int = TOP_K,
    false_flag_rate: float | None = None,
    source: str | None = None,
    device: str = "auto",
    engine: str = "auto",
    precision: str = "float32",
    ray: str | None = None,
) -> ScoreSummary:
    """Write one row an image to a .jsonl, .csv or .parquet file, in the order of `data`.

    Args:
        bundle: The bundle's folder.
        data: The images: a path, a torch or Hugging Face data set, or images in memory.
        out: The file to write. An image that cannot be read gets a row with its error.
        top_k: How many classes each row's `top` lists.
        false_flag_rate: Flag at this rate in place of the bundle's.
        source: The camera or client whose head answers, if it has one.
        device: "auto", "cpu", "cuda" or "cuda:N".
        engine: "auto", "onnxruntime" or "torch".
        precision: "float32", or on a GPU "float16".
        ray: The address of a Ray cluster to score on.

    Returns:
        The counts, the estimated accuracy, and where the guard stopped accepting.

    Raises:
        LaplaceServeError: An option, the bundle or the data cannot be used, or no image can be
            read. No file is written.
    """
    out = expanded(out)
    check_local(out, "--out")
    check_results_path(out)
    check_reachable(ray)
    dataset = open_data(data, "data", labels=False, ray=ray is not None)
    if out.is_file() and Path(dataset.path).is_file() and out.samefile(dataset.path):
        raise SettingsError(f"--out would overwrite the input {out}. Give another name.")
    options: dict[str, Any] = {"top_k": top_k, "false_flag_rate": false_flag_rate}
    with connect(ray, device) as cluster:
        if cluster is None:
            predictor = Predictor.load(
                bundle, device=device, engine=engine, threads=1, precision=precision
            )
            predictor = predictor.for_source(head_name(predictor.manifest, source))
            predictor.check_options(top_k, false_flag_rate)
            check_own_transforms(predictor.preprocessing, [dataset])
            manifest, head = predictor.manifest, predictor.head
            images = zip(dataset.names, dataset.sources(), strict=True)
            batching = Batching.for_one_thread(predictor.engine).with_processes(
                predictor.engine, predictor.preprocessing, len(dataset)
            )
            results = predictor.stream(images, batching=batching, **options)
        else:
            opened = read_bundle(Path(bundle))
            opened = opened.for_source(head_name(opened.manifest, source))
            manifest, head = opened.manifest, opened.head
            results = _score_on_cluster(cluster, opened, dataset, engine, precision, options)
        with closing(results):  # After Ctrl-C, nothing goes on decoding.
            guard = GuardedRun(head.change_test)
            return _write(results, dataset, out, manifest.accuracy_estimator, guard)


def _write(
    results: Iterator[Prediction | Failure],
    dataset: Dataset,
    out: Path,
    estimator: AccuracyEstimator | None,
    guard: GuardedRun,
) -> ScoreSummary:
    # A running sum, so that memory does not grow with the number of images.
    summary, squared_confidence = ScoreSummary(stops=guard.stops), 0.0
    classes = Counter[int]()

    def rows() -> Iterator[dict[str, Any]]:
        nonlocal squared_confidence
        with progress(str(dataset.path), len(dataset)) as advance:
            for row, result in enumerate(results, 1):
                if "error" in result:
                    summary.failed += 1
                    if summary.failed <= _LISTED:
                        log.warning("%s: %s", result["input"], result["error"]["message"])
                else:
                    seen = result["class_index"], result["ood_score"], result["ood_reasons"]
                    if guard.add(row, result["input"], *seen):
                        send_to_review(result, "source_changed")
                    summary.scored += 1
                    summary.flagged += result["ood"]
                    squared_confidence += result["confidence"] ** 2
                    classes[result["class_index"]] += 1
                    if decision := result["decision"]:
                        summary.accepted = (summary.accepted or 0) + (decision == "accept")
                advance(1)
                yield dict(result)
        if not summary.scored:
            raise DataError(f"No image in {dataset.path} can be read, so {out} was not written.")

    write_results(rows(), out)
    if estimator is not None:
        summary.estimated_accuracy = estimator.estimate(summary.scored, squared_confidence, classes)
    if dataset.ignored:
        names = ", ".join(dataset.ignored[:_LISTED])
        log.warning("Passed over %d file(s) that are not images: %s", len(dataset.ignored), names)
    return summary


def _score_on_cluster(
    cluster: Cluster,
    bundle: Bundle,
    dataset: Dataset,
    engine: str,
    precision: str,
    options: dict[str, Any],
) -> Generator[Prediction | Failure, None, None]:
    """In input order, with one shard's results in the driver at a time."""
    from .cluster.workers import WorkerSetup, make_shards, map_shards  # It imports Ray.

    # The bundle travels with the functions, so that workers need no copy of its folder.
    setup = WorkerSetup(
        partial(open_engine, bundle.backbone, engine=engine, precision=precision),
        partial(_prepare_worker, bundle, options),
    )
    shards = list(make_shards(dataset, cluster.workers))
    for results, _ in map_shards(cluster, setup, dataset, shards):
        yield from results


def _prepare_worker(
    bundle: Bundle, options: dict[str, Any], engine: Engine, batching: Batching
) -> "ProcessShard":
    predictor = Predictor(bundle, engine, Path())
    predictor.warm_up()

    def process(shard: "Shard", items: Iterator[Item]) -> tuple[list[Prediction | Failure], None]:
        images = zip(shard.names, items, strict=True)
        return list(predictor.stream(images, batching=batching, **options)), None

    return process
