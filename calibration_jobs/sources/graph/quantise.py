"""Quantise a backbone's convolutions to int8, in the QDQ form that ONNX Runtime fuses.

Activations are uint8, over the range that sample images reach. Weights have a scale for each output
channel and only 7 bits, so that no CPU saturates: one without VNNI adds two products in 16 bits.

Plain rounding of such weights, as in ONNX Runtime's `quantize_static`, makes most of the noise. So
each rounding error is made up for by the weights that are still to be rounded (GPTQ; Frantar et al.
2023), and the mean error by the bias (Nagel et al. 2019).
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from numpy.lib.stride_tricks import sliding_window_view
from onnx import TensorProto, helper, numpy_helper
from scipy.linalg import solve_triangular

from ....models.base.arrays import Activations, Floats
from ....models.base.backbone import FEATURES, INPUT, STAGES
from ....models.base.errors import ModelError
from ....models.engines import available_cpus
from ....models.engines.onnx_runtime import CPU_PROVIDER, open_session, read_signature
from .dataflow import OWN_PREFIX, Dataflow, attribute, opset_of

_HIGHEST_WEIGHT = 64  # 2 × 255 × 64 is below 2¹⁵
_PATCHES_AN_IMAGE = 48
# Errors are passed on within blocks of so many inputs, which bounds time and memory.
_BLOCK = 1152
_DAMPING = 0.1  # of the inputs' mean variance
_PER_CHANNEL_OPSET = 13


class Quantiser:
    """`observe` some images, then take the `graph`."""

    def __init__(self, backbone: bytes) -> None:
        self._model = _simplified(backbone)
        self._flow = flow = Dataflow(self._model)
        self._readers = defaultdict[str, list[onnx.NodeProto]](list)
        for node in flow.nodes:
            for name in node.input:
                self._readers[name].append(node)
        self._convolutions = {
            node.output[0]: _Convolution(node, flow)
            for node in flow.nodes
            if _is_float_convolution(node, flow)
        }
        if not self._convolutions or any("Quantize" in node.op_type for node in flow.nodes):
            raise ModelError(
                "--int8 needs a network with float32 convolutions, and this one has none, or is "
                "quantised already. Give the float network, or leave --int8 out."
            )
        self._ranges = dict.fromkeys(self._tensors_to_quantise(), (0.0, 0.0))
        tapped = onnx.ModelProto()
        tapped.CopyFrom(self._model)
        taps = sorted(self._ranges.keys() - {INPUT})
        tapped.graph.output.extend(map(helper.make_empty_tensor_value_info, taps))
        self._session = open_session(
            tapped.SerializeToString(), device="cpu", threads=available_cpus()
        )
        self._batch = read_signature(self._session)[1] or 1
        self._random = np.random.default_rng(0)

    def observe(self, image: Floats) -> Activations:
        """Take in one preprocessed image of (channels, height, width), and give its activations."""
        feed = {INPUT: np.stack([image] * self._batch)}
        names = [output.name for output in self._session.get_outputs()]
        maps = feed | dict(zip(names, map(np.asarray, self._session.run(names, feed)), strict=True))
        if not all(np.isfinite(values).all() for values in maps.values()):
            raise ModelError("The network gives NaN or infinite values. Check --mean and --std.")
        for name, (low, high) in self._ranges.items():
            values = maps[name]
            if (other := self._summand_before_relu(name)) in maps:
                values = np.maximum(values, -maps[other])  # All that is lower gives 0 as well.
            self._ranges[name] = min(low, values.min()), max(high, maps[name].max())
        for convolution in self._convolutions.values():
            convolution.observe(maps[convolution.node.input[0]][0], self._random)
        features = maps[FEATURES][:1]
        return Activations(features, maps.get(STAGES, features[:, :0])[:1])

    def graph(self, advance: Callable[[int], None] = lambda _: None) -> bytes:
        """Calls `advance` for each of `len(self)` convolutions."""
        new = _QdqGraph(self._ranges)
        new.quantise(INPUT)
        for node in self._flow.nodes:
            inputs = [new.dequantised.get(name, name) for name in node.input]
            if convolution := self._convolutions.get(node.output[0]):
                inputs[1:] = new.parameters(*convolution.rounded(new.step(node.input[0])))
                advance(1)
            new.nodes.append(copy := onnx.NodeProto())
            copy.CopyFrom(node)
            copy.input[:] = inputs
            if node.op_type == "MaxPool" and node.input[0] in self._ranges:
                self._ranges[node.output[0]] = self._ranges[node.input[0]]  # or it is not fused
            new.quantise(node.output[0])
        used, old = {name for node in new.nodes for name in node.input}, self._model.graph
        tensors = [*new.constants, *(tensor for tensor in old.initializer if tensor.name in used)]
        domains = {node.domain for node in new.nodes}
        return helper.make_model(
            helper.make_graph(new.nodes, "int8", old.input, old.output, tensors),
            opset_imports=[each for each in self._model.opset_import if each.domain in domains],
            ir_version=self._model.ir_version,
        ).SerializeToString()

    def __len__(self) -> int:
        return len(self._convolutions)

    def _tensors_to_quantise(self) -> Iterable[str]:
        """Around each convolution, and the sums between them. The last sum stays in float."""
        chosen: dict[str, None] = {}
        for node in self._flow.nodes:
            output = self._after_relu(node.output[0])
            feeds_convolution = any(
                reader.output[0] in self._convolutions for reader in self._readers[output]
            )
            if node.output[0] in self._convolutions:
                chosen |= dict.fromkeys([node.input[0], output])
            elif node.op_type == "Add" and feeds_convolution and chosen.keys() & {*node.input}:
                chosen |= dict.fromkeys(self._flow.varying_inputs(node))
        return chosen

    def _after_relu(self, name: str) -> str:
        readers = self._readers[name]
        return readers[0].output[0] if [each.op_type for each in readers] == ["Relu"] else name

    def _summand_before_relu(self, name: str) -> str | None:
        """b, if `name` is read only as a in Relu(a + b)."""
        match self._readers[name]:
            case [add] if add.op_type == "Add" and self._after_relu(add.output[0]) != add.output[0]:
                return add.input[add.input[0] == name]
        return None


class _Convolution:
    """Its weights, and the first two moments of the patches that they are multiplied with."""

    def __init__(self, node: onnx.NodeProto, flow: Dataflow) -> None:
        self.node, self._weight = node, flow.constant(node.input[1])
        has_bias = len(node.input) > 2 and node.input[2]
        self._bias = flow.constant(node.input[2]) if has_bias else np.zeros(len(self._weight))
        self._groups, inputs = attribute(node, "group", 1), self._weight[0].size
        self._blocks = [slice(start, start + _BLOCK) for start in range(0, inputs, _BLOCK)]
        self._count, self._sum = 0, np.zeros((self._groups, inputs))
        self._products = [np.zeros((), np.float32) for _ in self._blocks]
        self._waiting: list[Floats] = []

    def observe(self, maps: Floats, random: np.random.Generator) -> None:
        rows, columns = attribute(self.node, "dilations", [1, 1])
        reach = np.multiply(np.subtract(self._weight.shape[2:], 1), [rows, columns])
        # Every padding is taken for "same", and strides are left out: the moments barely differ.
        padded = np.pad(maps, [(0, 0), *((side // 2, side - side // 2) for side in reach)])
        windows = sliding_window_view(padded, (maps.shape[0], *(reach + 1)))[0]
        places = random.permutation(maps[0].size)[:_PATCHES_AN_IMAGE]
        patches = windows[np.unravel_index(places, maps.shape[1:])][..., ::rows, ::columns]
        self._waiting.append(patches.reshape(len(places), self._groups, -1))
        if sum(map(len, self._waiting)) >= _BLOCK // 2:  # Small products are slow.
            self._add_waiting()

    def _add_waiting(self) -> None:
        patches = np.concatenate(self._waiting).transpose(1, 0, 2)
        self._waiting, self._count = [], self._count + patches.shape[1]
        self._sum += patches.sum(axis=1)
        for at, block in enumerate(self._blocks):
            part = patches[..., block]
            self._products[at] = self._products[at] + part.transpose(0, 2, 1) @ part

    def rounded(self, input_step: float) -> tuple[np.ndarray, Floats, np.ndarray, Floats]:
        """The whole-number weights and their steps, then the same for the bias."""
        if self._waiting:
            self._add_waiting()
        weight = self._weight.reshape(len(self._weight), -1)
        steps = np.abs(weight).max(axis=1) / _HIGHEST_WEIGHT
        # The bias must fit 32 bits, also in a channel whose weights have died.
        steps = np.maximum(steps, np.abs(self._bias) / input_step / 2**30).clip(1e-20)
        exact = (weight / steps[:, None]).reshape(self._groups, -1, weight.shape[1])
        whole, means = np.empty_like(exact), self._sum / self._count
        for block, products in zip(self._blocks, self._products, strict=True):
            for group, mean in enumerate(means[:, block]):
                covariance = products[group] / self._count - np.outer(mean, mean)
                whole[group, :, block] = round_weights(exact[group, :, block], covariance)
        bias = self._bias / steps + ((exact - whole) @ means[..., None]).ravel()
        return (
            whole.reshape(self._weight.shape).astype(np.int8),
            steps.astype(np.float32),
            np.rint(bias / input_step).astype(np.int32),
            steps.astype(np.float32) * np.float32(input_step),
        )


def round_weights(weights: Floats, covariance: Floats) -> Floats:
    """Whole numbers near (outputs, inputs) `weights`, with little error on such inputs."""
    size = len(covariance)
    # The inputs that vary most go first, while many others can still make up for them.
    order = np.argsort(-covariance.diagonal(), kind="stable")
    damped = covariance[np.ix_(order, order)] + np.eye(size) * (
        _DAMPING * covariance.diagonal().clip(0).mean() + 1e-4 * np.abs(covariance).max() + 1e-30
    )
    # The upper Cholesky factor of the inverse. Row i says how input i's error is shared out.
    lower = np.linalg.cholesky(damped[::-1, ::-1])
    factor = solve_triangular(lower, np.eye(size), lower=True)[::-1, ::-1]
    shares = (factor / factor.diagonal()[:, None]).T.astype(np.float32, order="C")
    rows = weights.T[order].astype(np.float32)
    errors = np.empty_like(rows)
    for start in range(0, size, 64):
        rows[start : start + 64] -= shares[start : start + 64, :start] @ errors[:start]
        for at in range(start, min(start + 64, size)):
            wanted = rows[at] - shares[at, start:at] @ errors[start:at]
            rows[at] = np.rint(wanted).clip(-_HIGHEST_WEIGHT, _HIGHEST_WEIGHT)
            errors[at] = wanted - rows[at]
    return rows[np.argsort(order)].T


class _QdqGraph:
    def __init__(self, ranges: dict[str, tuple[float, float]]) -> None:
        self._ranges = ranges
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.dequantised: dict[str, str] = {}

    def step(self, name: str) -> float:
        low, high = self._ranges[name]
        return float(high - low) / 255 or 1.0

    def quantise(self, name: str) -> None:
        if name in self._ranges:
            zero = round(-self._ranges[name][0] / self.step(name))
            grid = self._constants(np.float32(self.step(name)), np.uint8(zero))
            levels = self._add("QuantizeLinear", name, *grid)
            self.dequantised[name] = self._add("DequantizeLinear", levels, *grid)

    def parameters(
        self, weight: np.ndarray, steps: Floats, bias: np.ndarray, bias_steps: Floats
    ) -> list[str]:
        parts = (weight, steps, np.zeros(len(steps), np.int8)), (bias, bias_steps)
        return [self._add("DequantizeLinear", *self._constants(*part), axis=0) for part in parts]

    def _constants(self, *values: np.ndarray | np.generic) -> list[str]:
        for value in values:
            name = f"{OWN_PREFIX}int8/constant/{len(self.constants)}"
            self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return [tensor.name for tensor in self.constants[-len(values) :]]

    def _add(self, operator: str, *inputs: str, axis: int | None = None) -> str:
        output = f"{OWN_PREFIX}int8/{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], axis=axis))
        return output


def _is_float_convolution(node: onnx.NodeProto, flow: Dataflow) -> bool:
    if node.op_type != "Conv" or not {*node.input[1:]} <= {"", *flow.initializers}:
        return False
    weight = flow.initializers[node.input[1]]
    return weight.data_type == TensorProto.FLOAT and len(weight.dims) == 4


def _simplified(backbone: bytes) -> onnx.ModelProto:
    """With constants and batch normalisation folded in, and standard operators alone."""
    model = onnx.load_from_string(backbone)
    if opset_of(model) < _PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(Path(folder, "simplified.onnx"))
        options.log_severity_level = 4
        onnxruntime.InferenceSession(model.SerializeToString(), options, [CPU_PROVIDER])
        return onnx.load(options.optimized_model_filepath)
