"""Cut a classifier into a backbone and its last linear layer, and check both on trial images.

The backbone of a convolutional network also gives its earlier stages, pooled.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from ....models.base.backbone import FEATURES, INPUT, STAGES, Backbone, LastLayer
from ....models.base.errors import ModelError
from ....models.base.machine import available_cpus
from ....models.engines.base import quantises_dynamically
from ....models.engines.onnx_runtime import OnnxRuntimeEngine, open_session
from .dataflow import Dataflow, NodeBuilder, attribute
from .head import FINAL_OPS, GraphHead, find_head, takes_columns
from .inputs import InputLayout, input_adapter, input_layout, pixels_input, source_graph

_IMAGE_COUNT = 4
_EXPORT_IN_EVAL_MODE = "Export the model in evaluation mode, so that it ends at its logits."
# The batch's size and the image's place in it stay the same, and so does all rounding.
_BATCH_TOLERANCE = 1e-6
_ONE_A_CALL = (
    "The images of a batch would change each other's answers, as with dynamic quantisation. "
    "So the network runs one image a call, here and wherever the bundle is loaded."
)

# ONNX defines these on NCHW only, so they reveal where the channels are.
_CONVOLUTIONS = ("Conv", "FusedConv", "ConvInteger", "QLinearConv")
_AXIS_LOSING_OPS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Gather", "SplitToSequence")
_NCHW = (0, 1, 2, 3)


@dataclass(frozen=True)
class SplitModel:
    onnx: bytes = field(repr=False)  # from INPUT to FEATURES and STAGES
    last_layer: LastLayer
    final_op: str | None  # "Softmax", "LogSoftmax" or "Sigmoid"
    stage_shapes: list[tuple[int, int, int]]  # (c, h, w) of each tensor pooled into STAGES
    one_image_a_call: bool = False  # since an image's answer would depend on the rest of its batch

    @property
    def notes(self) -> tuple[str, ...]:
        return (_ONE_A_CALL,) if self.one_image_a_call else ()


class _TrialRun(NamedTuple):
    batch: int  # images a run, at which `shapes` were seen
    pixels: np.ndarray
    logits: np.ndarray  # one flat row an image
    output: np.ndarray  # the same after the final op
    shapes: dict[str, tuple[int, ...]]


def split_model(model: onnx.ModelProto, shape: tuple[int, int, int]) -> SplitModel:
    """Split for images of `shape` (c, h, w), and verify that Wφ + b gives the model's answers.

    The same model and shape always give the same bytes, and `model` is left as it is.
    """
    layout, flow = input_layout(model), source_graph(model)
    head = find_head(flow)
    taps = possible_taps(flow, head.features)
    trial = _run_trial(flow, layout, shape, head, [head.features, *(tap.tensor for tap in taps)])
    _check_answers(head, trial)

    stages = find_stages(taps, trial.shapes)
    stage_shapes = [tap.shape(trial.shapes) for tap in stages]
    widths = {FEATURES: head.last_layer.weight.shape[1]}
    nodes = input_adapter(flow.model, layout)
    nodes += _feature_nodes(flow, head, rank=len(trial.shapes[head.features]))
    if stages:
        widths[STAGES] = sum(channels for channels, _, _ in stage_shapes[:-1]) + 1
        nodes += stage_nodes(stages)

    def backbone(batch: int | None, replacements: list[onnx.NodeProto]) -> bytes:
        outputs = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch or "n", width])
            for name, width in widths.items()
        ]
        return flow.extract([pixels_input(batch, shape)], outputs, [*nodes, *replacements])

    was_traced_fixed = layout.batch is not None or trial.batch == 1
    freed = _dynamic_batch_reshapes(flow, head.features, trial.batch) if was_traced_fixed else []
    graph = backbone(None, freed)
    if not (mixes := quantises_dynamically(graph)):
        try:
            engine = _verified(graph, flow, head, trial)
        except ModelError:
            # The batch size is written in too deeply; the engine feeds such a graph in pieces.
            engine = _verified(graph := backbone(trial.batch, []), flow, head, trial)
        mixes = _depends_on_batch(engine, *trial.pixels[:2])
    if mixes:
        graph = backbone(1, freed if trial.batch > 1 else [])
        try:
            _verified(graph, flow, head, _run_trial(flow, layout, shape, head, [], alone=True))
        except ModelError as error:
            if (layout.batch or 1) == 1:
                raise
            raise ModelError(
                f"The model takes only batches of {layout.batch}, whose images change each other's "
                "answers, as with dynamic quantisation. Export it with a batch size of 1."
            ) from error
    return SplitModel(graph, head.last_layer, head.final_op, stage_shapes, mixes)


def _feature_nodes(flow: Dataflow, head: GraphHead, rank: int) -> list[onnx.NodeProto]:
    """Nodes from the last layer's input to FEATURES."""
    new = NodeBuilder("features")
    features = new.add("Cast", head.features, to=TensorProto.FLOAT)
    if head.linear.op_type == "Conv":
        features = new.add("GlobalAveragePool", features)
    elif rank == 2 and takes_columns(flow, head.linear):
        features = new.add("Transpose", features, perm=[1, 0])
    target = new.constant([-1, head.last_layer.weight.shape[1]], np.int64)
    new.add("Reshape", features, target, output=FEATURES)
    return new.nodes


def _dynamic_batch_reshapes(flow: Dataflow, features: str, batch: int) -> list[onnx.NodeProto]:
    """Reshape nodes to replace those into which the export wrote its batch size.

    That the first axis is the batch is a guess, which the caller has to verify.
    """
    new = NodeBuilder("batch")
    for node in flow.varying_nodes(features):
        if node.op_type != "Reshape" or not flow.is_constant(node.input[1]):
            continue
        first, *rest = flow.constant(node.input[1]).tolist() or [0]
        if first <= 0 or first % batch:
            continue
        # Only one axis may be inferred (-1); 0 copies the size from the input.
        target = new.constant([0 if -1 in rest else -1, *rest], np.int64)
        new.add("Reshape", node.input[0], target, output=node.output[0])
    return new.nodes


def _run_trial(
    flow: Dataflow,
    layout: InputLayout,
    shape: tuple[int, int, int],
    head: GraphHead,
    measured: list[str],
    alone: bool = False,
) -> _TrialRun:
    """Shapes are measured, as inference loses them at the first computed Pad or Reshape.

    With `alone`, each batch is filled with copies of one image.
    """
    new = NodeBuilder("trial")
    names = [new.add("Identity", name) for name in (head.logits, head.output)]
    names += [new.add("Shape", name) for name in measured]
    graph = flow.extract(
        # The declared sizes, so that a size that does not fit is a failed run, not a bad graph.
        [pixels_input(layout.batch, (layout.channels, layout.height, layout.width))],
        [onnx.ValueInfoProto(name=name) for name in names],
        [*input_adapter(flow.model, layout), *new.nodes],
    )
    session = open_session(graph, device="cpu", threads=available_cpus())

    failure = None
    # A batch axis may be declared free while the graph works for one image only.
    for batch in [layout.batch] if layout.batch else [2, 1]:
        copies = batch if alone else 1
        run_count = -(-_IMAGE_COUNT * copies // batch)
        pixels = _images(run_count * batch // copies, shape)
        pieces = np.split(pixels.repeat(copies, axis=0), run_count)
        try:
            runs = [session.run(names, {INPUT: piece}) for piece in pieces]
            logits, output = (
                np.concatenate([np.reshape(np.asarray(run[at]), (batch, -1)) for run in runs])
                for at in (0, 1)
            )
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            failure = error
            continue
        sizes = [tuple(np.asarray(size).tolist()) for size in runs[0][2:]]
        shapes = dict(zip(measured, sizes, strict=True))
        return _TrialRun(batch, pixels, logits[::copies], output[::copies], shapes)
    raise ModelError(
        f"The model does not run on images of {'×'.join(map(str, shape))} (channels × height × "
        f"width). Set --size or --preprocess to what it was trained on. The cause: {failure}"
    ) from failure


def _images(count: int, shape: tuple[int, int, int]) -> np.ndarray:
    """Noise in 0–1, each with its own colour and contrast: pure noise all looks alike."""
    random = np.random.default_rng(0)
    colour = random.random((count, shape[0], 1, 1), np.float32)
    contrast = random.uniform(0.1, 0.9, (count, 1, 1, 1)).astype(np.float32)
    return (1 - contrast) * colour + contrast * random.random((count, *shape), np.float32)


def _tolerance_for(flow: Dataflow) -> float:
    """Relative to the logits: taps change which nodes are fused, and so how they round."""
    is_coarse = any(
        tensor.data_type == TensorProto.FLOAT16 for tensor in flow.initializers.values()
    ) or any(
        "quantize" in node.op_type.lower() or attribute(node, "to") == TensorProto.FLOAT16
        for node in flow.nodes
    )
    return 2e-2 if is_coarse else 2e-4


def _check_answers(head: GraphHead, trial: _TrialRun) -> None:
    """Stop unless the source gives one finite row of class scores an image."""
    logits, output = trial.logits, trial.output
    count = len(head.last_layer.weight)
    if logits.shape[1] != count:
        raise ModelError(
            f"The model gives {logits.shape[1]} values an image from a last layer of {count}, so "
            "it scores positions, as a segmenter or detector does. Only a classifier of whole "
            "images can be calibrated."
        )
    if not np.isfinite(logits).all():
        raise ModelError(
            "The model's logits are not finite on test images. Check its weights for NaN; "
            "if it is float16, export it in float32."
        )
    expected = FINAL_OPS[head.final_op](logits.astype(np.float64))
    if head.final_op == "LogSoftmax":  # The tolerances are for probabilities.
        output, expected = np.exp(output), np.exp(expected)
    if not np.allclose(output, expected, rtol=5e-3, atol=5e-3):
        raise ModelError(
            f"The model's output {head.output!r} is not the {head.final_op or 'value'} of each "
            "image's logits. Check the axis and type of its last nodes, or export it so that it "
            "ends at its logits."
        )


def _verified(graph: bytes, flow: Dataflow, head: GraphHead, trial: _TrialRun) -> OnnxRuntimeEngine:
    """Compare before the final op, where a saturated softmax cannot hide a difference."""
    engine = OnnxRuntimeEngine(
        Backbone(graph), device="cpu", threads=available_cpus(), piece_pixels=trial.pixels.size
    )
    try:
        # In other batches than the source's, to expose a graph that mixes its images.
        parts = [engine.run(pixels) for pixels in (trial.pixels[:1], trial.pixels[1:4])]
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise ModelError(
            f"The model does not run without its last layer: {error}. {_EXPORT_IN_EVAL_MODE}"
        ) from error
    if [(len(part.features), len(part.stages)) for part in parts] != [(1, 1), (3, 3)]:
        raise ModelError(
            "The model's last layer does not take one feature vector an image. Export it with "
            "the pooling before that layer."
        )
    features = np.concatenate([part.features for part in parts]).astype(np.float64)
    expected = trial.logits[:4].astype(np.float64)
    difference = np.abs(head.last_layer.logits(features) - expected).max()
    # The terms of a sum set its rounding error, even where they cancel.
    terms = np.sqrt(features**2 @ head.last_layer.weight.T.astype(np.float64) ** 2)
    if not difference <= _tolerance_for(flow) * max(np.abs(expected).max(), terms.max()):
        raise ModelError(
            f"The last layer that was found does not reproduce the model's logits: they differ "
            f"by up to {difference:.3g}. The model may be random, mix the images of a batch, or "
            f"rearrange its logits. {_EXPORT_IN_EVAL_MODE}"
        )
    return engine


def _depends_on_batch(engine: OnnxRuntimeEngine, image: np.ndarray, other: np.ndarray) -> bool:
    """Whether an image's output depends on the rest of its batch. Both are in 0–1."""

    def output_beside(neighbour: np.ndarray) -> np.ndarray:
        return np.hstack(engine.run(np.stack([neighbour, image, neighbour])))[1]

    expected = output_beside(image)
    limit = _BATCH_TOLERANCE * np.abs(expected).max()

    def is_changed_by(neighbour: np.ndarray) -> bool:
        try:
            return not np.allclose(output_beside(neighbour), expected, rtol=0, atol=limit)
        except Exception:  # A graph that looks pixels up in a table takes none out of range.
            return False

    # One image of the usual range, and one beyond it at both ends, as after any normalisation.
    return is_changed_by(other) or is_changed_by(255 * (other - other.mean()))


@dataclass(frozen=True)
class Tap:
    tensor: str
    to_nchw: tuple[int, ...]  # the Transpose that would put its axes in that order
    pooled: bool  # whether a pooling node made it

    def shape(self, shapes: dict[str, tuple[int, ...]]) -> tuple[int, int, int]:
        _, channels, height, width = (shapes[self.tensor][axis] for axis in self.to_nchw)
        return channels, height, width


def possible_taps(flow: Dataflow, features: str) -> list[Tap]:
    """The feature maps that the whole computation passes through, in order."""
    nodes = flow.varying_nodes(features)
    orders = _axis_orders(flow, nodes)
    readers = Counter(name for node in nodes for name in flow.varying_inputs(node))
    readers[features] += 1
    unread = {name for name in readers if name not in flow.producer}
    taps = []
    for node in nodes:
        for name in flow.varying_inputs(node):
            readers[name] -= 1
        unread = {name for name in (*unread, *node.output) if readers[name]}
        name = node.output[0]
        if unread == {name} and name in orders and not _is_padded_or_quantised(flow, node):
            pooled = "Pool" in node.op_type or "Reduce" in node.op_type
            taps.append(Tap(name, orders[name], pooled))
    return taps


def _is_padded_or_quantised(flow: Dataflow, node: onnx.NodeProto) -> bool:
    """Whether a node gives only a padded or quantised form of an earlier tensor."""
    while node.op_type in ("Transpose", "Identity", "Cast") and node.input[0] in flow.producer:
        node = flow.producer[node.input[0]]
    return node.op_type in ("Pad", "QuantizeLinear")


def _axis_orders(flow: Dataflow, nodes: list[onnx.NodeProto]) -> dict[str, tuple[int, ...]]:
    """Where n, c, h and w lie in each tensor that follows a convolution."""
    orders: dict[str, tuple[int, ...]] = {}
    for node in nodes:
        known = [orders[name] for name in flow.varying_inputs(node) if name in orders]
        if node.op_type in _CONVOLUTIONS:
            orders[node.output[0]] = _NCHW
        elif known and node.op_type == "Transpose":
            if len(permutation := attribute(node, "perm", [])) == 4:
                orders[node.output[0]] = tuple(permutation.index(axis) for axis in known[0])
        elif known and node.op_type not in _AXIS_LOSING_OPS:
            orders.update(dict.fromkeys(node.output, known[0]))
    return orders


def find_stages(taps: list[Tap], shapes: dict[str, tuple[int, ...]]) -> list[Tap]:
    """The last tap at each resolution, or none for a network that works at only one."""
    last_at: dict[tuple[int, int], Tap] = {}
    for tap in taps:
        if len(shapes[tap.tensor]) != 4:
            continue
        resolution = tap.shape(shapes)[1:]
        if tap.pooled and resolution == (1, 1):  # the global pooling
            break
        last_at.pop(resolution, None)
        last_at[resolution] = tap
    return list(last_at.values()) if len(last_at) > 1 else []


def stage_nodes(stages: list[Tap]) -> list[onnx.NodeProto]:
    """Nodes from the tapped tensors to STAGES."""
    new = NodeBuilder("stages")
    statistics = []
    for tap in stages:
        maps = new.add("Cast", tap.tensor, to=TensorProto.FLOAT)
        if tap.to_nchw != _NCHW:
            maps = new.add("Transpose", maps, perm=tap.to_nchw)
        statistics.append(_peak(new, maps) if tap is stages[-1] else _pool(new, maps))
    new.add("Concat", *statistics, output=STAGES, axis=1)
    return new.nodes


def _pool(new: NodeBuilder, maps: str) -> str:
    # Unlike ReduceMean, this runs in ONNX Runtime's blocked layout, with no copy of the maps.
    return new.add("Flatten", new.add("GlobalAveragePool", maps))


def _peak(new: NodeBuilder, maps: str) -> str:
    """The features already hold the final stage's means, so it gives only this one number."""
    # Clipped, so that the torch engine may read the maps on either side of a final ReLU.
    highest = new.add("Relu", new.add("Flatten", new.add("GlobalMaxPool", maps)))
    # Pooling again takes the mean over channels in a way that is the same in every opset.
    row = new.add("Reshape", highest, new.constant([0, 1, -1, 1], np.int64))
    return _pool(new, row)
