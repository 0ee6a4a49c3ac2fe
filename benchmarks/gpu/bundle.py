"""A bundle of a network with random weights, from the real `fit`, and images to send to it."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from ..serving.networks import Network
from ..serving.self_labelled import (
    clear_labels,
    fit_self_labelled,
    photo_preprocessing,
    random_last_layer,
)
from .options import Options
from .photos import write_photos
from .subjects import Plain, random_network

_BATCH = 20


def make_bundle(options: Options, folder: Path) -> Network:
    fit_images, val_images = (300, 500) if options.on_gpu else (20, 40)
    files = write_photos(folder / "images", fit_images + val_images)
    preprocessing = photo_preprocessing(options.size)
    architecture, network = random_network(options.network)

    device = options.device if torch.cuda.is_available() else "cpu"
    plain, batches = Plain(network).eval().to(device), []
    for start in range(0, len(files), _BATCH):
        pixels = [preprocessing.prepare(file.read_bytes()) for file in files[start:][:_BATCH]]
        with torch.no_grad():
            batches.append(plain(torch.tensor(np.stack(pixels), device=device))[0].cpu().numpy())
    features = np.concatenate(batches)

    [last] = (each for each in network.cpu().children() if isinstance(each, nn.Linear))
    layer = random_last_layer(features, last.out_features)
    last.load_state_dict({"weight": torch.tensor(layer.weight), "bias": torch.tensor(layer.bias)})
    torch.save(network.state_dict(), weights := folder / "weights.pt")
    source = f"{architecture.library}:{architecture.name}".removeprefix("builtin:")
    logits = layer.logits(features)
    fit_self_labelled(
        source, files, logits, fit_images, preprocessing, folder, weights=weights, device=device
    )
    return Network(options.network, folder, clear_labels(files[fit_images:], logits[fit_images:]))
