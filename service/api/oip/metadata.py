"""What the server says of itself and of a model, over REST and over gRPC."""

import json
from importlib.metadata import version

from ....models.predictor import Predictor
from ...registry.catalog import Models
from .inputs import describe_inputs
from .messages import ModelMetadata, ServerMetadata
from .outputs import describe_outputs

# The protocol's name for ONNX, which is how a bundle holds its network, whatever engine runs it.
_PLATFORM = "onnx_onnxv1"


def describe_server() -> ServerMetadata:
    name, extensions = "laplace-serve", ["binary_tensor_data", "parameters"]
    return ServerMetadata(name=name, version=version(name), extensions=extensions)


def describe_model(models: Models, predictor: Predictor) -> ModelMetadata:
    image, pixels = describe_inputs(predictor.preprocessing.shape)
    properties = {
        "classes": predictor.manifest.with_all_classes().classes,
        "heads": {source: predictor.head_version(source) for source in predictor.source_heads},
    }
    return ModelMetadata(
        name=predictor.name,
        versions=models.versions(predictor.name),
        platform=_PLATFORM,
        inputs=[image],
        alternative_inputs=[pixels],
        outputs=describe_outputs(),
        properties={name: json.dumps(value) for name, value in properties.items()},
    )
