"""What coarse arithmetic and wrong weights do to a bundle's answers, and to its probes.

    python benchmarks/gpu_tolerance.py BUNDLE VALIDATION_DATA [--images 200]

It runs on the CPU. A short mantissa is imitated by rounding what each convolution takes and gives.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from laplace_serve.calibration_jobs.data.load import open_dataset
from laplace_serve.models.base.backbone import Activations
from laplace_serve.models.bundle.bundle import read_bundle
from laplace_serve.models.bundle.load_check import ReferenceInputs, expand
from laplace_serve.models.engines import Engine, open_engine
from laplace_serve.models.head.flag import is_flagged


def rounded(tensor: torch.Tensor, bits: int) -> torch.Tensor:
    dropped = 23 - bits
    whole = tensor.contiguous().view(torch.int32) + (1 << dropped - 1)
    return (whole >> dropped << dropped).view(torch.float32)


def convolutions(engine: Engine) -> Iterator[torch.nn.Conv2d]:
    return (each for each in engine._network.modules() if isinstance(each, torch.nn.Conv2d))


def shorten(engine: Engine, bits: int, outputs: bool = True) -> None:
    for layer in convolutions(engine):
        layer.weight.data = rounded(layer.weight.data, bits)
        layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0], bits))
        if outputs:
            layer.register_forward_hook(lambda _, __, output: rounded(output, bits))


def disturb(engine: Engine, share: float) -> None:
    torch.manual_seed(0)
    for layer in convolutions(engine):
        layer.weight.data *= 1 + share * torch.randn_like(layer.weight)


DAMAGE: dict[str, Callable[[Engine], None]] = {
    "float32, the other engine": lambda _: None,
    "10 bits in (TF32)": partial(shorten, bits=10, outputs=False),
    "10 bits in and out (float16)": partial(shorten, bits=10),
    "8 bits": partial(shorten, bits=8),
    "7 bits (bfloat16)": partial(shorten, bits=7),
    "5 bits": partial(shorten, bits=5),
    "weights off by 1%": partial(disturb, share=0.01),
}


def run(engine: Engine, pixels: np.ndarray) -> Activations:
    step = max(2**17 // pixels[0, 0].size, 1)
    pieces = [engine.run(pixels[start : start + step]) for start in range(0, len(pixels), step)]
    return Activations(*map(np.concatenate, zip(*pieces, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="one that the torch engine can run")
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=200)
    arguments = parser.parse_args()
    bundle = read_bundle(arguments.bundle)
    preprocessing, rate = bundle.manifest.preprocessing, bundle.manifest.settings.false_flag_rate
    images = islice(open_dataset(arguments.data).items(), arguments.images)
    pixels = np.stack([preprocessing.prepare(image) for image in images])
    start = partial(open_engine, bundle.backbone, device="cpu", threads=1)
    fitted = start(engine="onnxruntime")
    reference_inputs = ReferenceInputs.record(fitted, preprocessing.shape, preprocessing.normalise)
    inputs = preprocessing.normalise(expand(reference_inputs.patterns, *preprocessing.size))
    measured = preprocessing.pixel_statistics(pixels)
    before = bundle.head.score(run(fitted, pixels), measured)

    print(f"{bundle.manifest.name}, {len(pixels)} images; changes are mean / largest\n")
    print("| Damage | Probe error | Confidence | p-value | Labels changed | Flags changed |")
    print("|---|---|---|---|---|---|")
    for name, damage in DAMAGE.items():
        engine = start(engine="torch")
        damage(engine)
        after = bundle.head.score(run(engine, pixels), measured)
        confidence = np.abs(after.probabilities.max(axis=1) - before.probabilities.max(axis=1))
        p_value = np.abs(after.ood_p_value - before.ood_p_value)
        flips = is_flagged(after.ood_p_value, rate) != is_flagged(before.ood_p_value, rate)
        print(
            f"| {name} | {reference_inputs.error(engine.run(inputs)):.1e} "
            f"| {confidence.mean():.4f} / {confidence.max():.4f} "
            f"| {p_value.mean():.4f} / {p_value.max():.4f} "
            f"| {(after.class_index != before.class_index).sum()} "
            f"| {flips.sum()} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
