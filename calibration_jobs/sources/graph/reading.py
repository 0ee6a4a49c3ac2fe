"""Load an ONNX file, with its external data."""

import os
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper
from onnx.checker import ValidationError

from ....models.base.errors import ModelError
from .dataflow import walk_graphs

MAX_BYTES = 2**31 - 1  # protobuf's limit on one message


def read_onnx(path: str | os.PathLike[str]) -> onnx.ModelProto:
    """Load a model together with the weights that it keeps in side files."""
    path = Path(path)
    try:
        _check_size(path, path.stat().st_size)
        _refuse_lfs_pointer(path)
        model = onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.node or not model.opset_import:
        raise ModelError(
            f"{path} is not an ONNX model, or is cut short. Copy or export it again. "
            "A torch checkpoint goes to --weights, with its architecture as --model."
        )
    _load_external_data(model, path)
    return model


def _load_external_data(model: onnx.ModelProto, path: Path) -> None:
    tensors = list(_external_tensors(model))
    try:
        places = [path.parent / external_data_helper.ExternalDataInfo(t).location for t in tensors]
        for file in set(places):
            if not file.is_file():
                raise ModelError(
                    f"{path} keeps its weights in {file.name}, which is missing. "
                    f"Copy that file to {file}."
                )
            _refuse_lfs_pointer(file)
        _check_size(path, sum(file.stat().st_size for file in {path, *places}))
        for tensor, file in zip(tensors, places, strict=True):
            _load_tensor(tensor, file, path)
    except (OSError, ValueError, ValidationError) as error:
        raise ModelError(
            f"Cannot read the weights that {path} keeps in a side file: {error} "
            "Copy the model and its side file again, as plain files in one folder."
        ) from error


def _load_tensor(tensor: onnx.TensorProto, file: Path, path: Path) -> None:
    folder, real_folder = path.parent, path.resolve().parent
    # onnx refuses links, so that a model cannot read arbitrary files. A Hugging Face cache links
    # model and weights into one folder, so follow only a link to a file beside the real model.
    if file.is_symlink() and file.resolve().parent == real_folder:
        folder = real_folder
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = file.resolve().name
    external_data_helper.load_external_data_for_tensor(tensor, str(folder))
    tensor.data_location = tensor.DEFAULT
    del tensor.external_data[:]


def _external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in walk_graphs(model.graph):
        constants = (attribute.t for node in graph.node for attribute in node.attribute)
        yield from filter(external_data_helper.uses_external_data, (*graph.initializer, *constants))


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise ModelError(
            f"{path} takes {size / 2**30:.1f} GB with its weights, and a bundle holds a network "
            "of up to 2 GB. Export it in float16, or use a smaller network."
        )


def _refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise ModelError(f"{path} is a Git LFS pointer, not the file itself. Run: git lfs pull")
