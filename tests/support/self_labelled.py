"""`fit` stops at chance, so a network that has hardly learnt gets its own answers as labels."""

import numpy as np

from laplace_serve.calibration_jobs.data.load import open_data
from laplace_serve.calibration_jobs.sources.load import load_network
from laplace_serve.models.engines import open_engine
from laplace_serve.models.head.laplace import softmax


def self_labelled(folder, val):
    """`val` with the answers of a trained folder, its classes, and its probabilities there."""
    network, images = load_network(str(folder)), list(open_data(val, "val").items())
    pixels = np.stack([network.preprocessing.prepare(image) for image in images])
    features = open_engine(network.backbone, device="cpu").run(pixels).features
    probabilities = softmax(network.last_layer.logits(features))
    names = [network.classes.names[at] for at in probabilities.argmax(axis=1)]
    return (images, names), network.classes, probabilities
