"""Quantise a backbone's convolutions to int8, in the QDQ form that ONNX Runtime fuses.

Activations are uint8, over the range that sample images reach. Weights have a scale for each output
channel and only 7 bits, so that no CPU saturates: one without VNNI adds two products in 16 bits.

Plain rounding of such weights, as in ONNX Runtime's `quantize_static`, makes most of the noise. So
each rounding error is made up for by the weights that are still to be rounded (GPTQ; Frantar et al.
2023), and the mean error by the bias. Weak channels are first scaled up, since all channels of a
tensor share its 256 levels (both after Nagel et al. 2019).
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

from ....models.base.backbone import FEATURES, INPUT, STAGES, Activations, Floats
from ....models.base.errors import ModelError
from ....models.base.machine import available_cpus
from ....models.engines.onnx_runtime import CPU_PROVIDER, open_session, read_signature
from .dataflow import OWN_PREFIX, Dataflow, attribute, inputs_of, opset_of

_HIGHEST_WEIGHT = 64  # 2 × 255 × 64 is below 2¹⁵
_PATCHES_AN_IMAGE = 48
# Errors are passed on within blocks of so many inputs, which bounds time and memory.
_BLOCK = 1152
_DAMPING = 0.1  # of the inputs' mean variance
_PER_CHANNEL_OPSET = 13
_WEAKEST_CHANNEL = 0.1  # of the strongest; one that seems weaker may just be rare
_GLOBAL_POOLS = ("GlobalAveragePool", "GlobalMaxPool")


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
        # The lowest and the highest value of each channel.
        self._ranges = {name: np.zeros((2, 1)) for name in self._tensors_to_quantise()}
        self._areas: dict[str, int] = {}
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
            other = self._summand_before_relu(name) or ""
            if other in maps and maps[other].shape == values.shape:
                values = np.maximum(values, -maps[other])  # All that is lower gives 0 as well.
            self._areas[name] = values[0, 0].size
            axes = tuple(axis for axis in range(values.ndim) if axis != 1)
            lowest, highest = values.min(axis=axes), maps[name].max(axis=axes)
            self._ranges[name] = np.stack([np.minimum(low, lowest), np.maximum(high, highest)])
        for convolution in self._convolutions.values():
            convolution.observe(maps[convolution.node.input[0]][0], self._random)
        features = maps[FEATURES][:1]
        return Activations(features, maps.get(STAGES, features[:, :0])[:1])

    def graph(self, advance: Callable[[int], None] = lambda _: None) -> bytes:
        """Calls `advance` for each of `len(self)` convolutions."""
        gains = self._channel_gains()
        scaled = {name: ends * gains.get(name, 1) for name, ends in self._ranges.items()}
        ranges = {name: (ends.min(), ends.max()) for name, ends in scaled.items()}
        new = _QdqGraph(ranges)
        new.quantise(INPUT)
        for node in self._flow.nodes:
            inputs = [new.dequantised.get(name, name) for name in node.input]
            source, target = next(iter(node.input), ""), node.output[0]
            if convolution := self._convolutions.get(target):
                around = (gains.get(name, np.ones(1)) for name in (source, target))
                inputs[1:] = new.parameters(*convolution.rounded(new.step(source), *around))
                advance(1)
            new.nodes.append(copy := onnx.NodeProto())
            copy.CopyFrom(node)
            copy.input[:] = inputs
            if node.op_type in _GLOBAL_POOLS and source in gains:
                new.divide_last_output(gains[source][:, None, None].astype(np.float32))
            if node.op_type == "MaxPool" and source in ranges:
                ranges[target] = ranges[source]  # or it is not fused
            new.quantise(target)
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

    def _channel_gains(self) -> dict[str, Floats]:
        """For the tensors in which a convolution can scale a channel up, and the next one down."""
        tied: dict[str, set[str]] = {}  # tensors that must have the same gains
        fixed = {INPUT, *self._flow.outputs, *self._flow.initializers}
        # A channel of the last stage may fire for one class alone, which the sample lacks.
        last_area = self._areas[self._after_relu([*self._convolutions][-1])]
        fixed.update(name for name, area in self._areas.items() if area <= last_area)
        for node in self._flow.nodes:
            if node.op_type in ("Relu", "MaxPool", "Add"):
                names = (*node.input, *node.output)
                group = set[str]().union(*(tied.get(name, {name}) for name in names))
                tied |= dict.fromkeys(group, group)
            elif node.op_type in _GLOBAL_POOLS:
                fixed.update(node.output)
            elif node.output[0] not in self._convolutions:
                fixed.update(inputs_of(node), node.output)
        gains = {}
        for name in self._ranges:
            group = tied.get(name, {name})
            reaches = [np.abs(self._ranges[each]).max(axis=0) for each in group & {*self._ranges}]
            if not group & fixed and len({len(reach) for reach in reaches}) == 1:
                used = np.max([reach / (reach.max() or 1) for reach in reaches], axis=0)
                # Only half of the way, since the weights that read a channel lose what it gains.
                gains |= dict.fromkeys(group, used.clip(_WEAKEST_CHANNEL) ** -0.5)
        return gains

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
        self._products: list[Floats] = [np.zeros((), np.float32) for _ in self._blocks]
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

    def rounded(
        self, input_step: float, input_gains: Floats, output_gains: Floats
    ) -> tuple[np.ndarray, Floats, np.ndarray, Floats]:
        """The whole-number weights and their steps, then the same for the bias."""
        if self._waiting:
            self._add_waiting()
        gains = np.repeat(input_gains, self._sum.size // len(input_gains)).reshape(self._sum.shape)
        grouped = self._weight.reshape(self._groups, -1, gains.shape[1]) / gains[:, None]
        weight = grouped.reshape(len(self._weight), -1) * output_gains[:, None]
        bias = self._bias * output_gains
        steps = np.abs(weight).max(axis=1) / _HIGHEST_WEIGHT
        # The bias must fit 32 bits, also in a channel whose weights have died.
        steps = np.maximum(steps, np.abs(bias) / input_step / 2**30).clip(1e-20)
        exact = (weight / steps[:, None]).reshape(self._groups, -1, weight.shape[1])
        whole, means = np.empty_like(exact), self._sum / self._count
        for block, products in zip(self._blocks, self._products, strict=True):
            for group, mean in enumerate(means[:, block]):
                covariance = products[group] / self._count - np.outer(mean, mean)
                covariance *= np.outer(gains[group, block], gains[group, block])
                whole[group, :, block] = round_weights(exact[group, :, block], covariance)
        bias = bias / steps + ((exact - whole) @ (means * gains)[..., None]).ravel()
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

    def divide_last_output(self, divisor: Floats) -> None:
        output, undivided = self.nodes[-1].output[0], f"{OWN_PREFIX}int8/{len(self.nodes)}"
        self.nodes[-1].output[0] = undivided
        self.nodes.append(helper.make_node("Div", [undivided, *self._constants(divisor)], [output]))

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
