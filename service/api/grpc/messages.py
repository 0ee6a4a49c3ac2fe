"""The protobuf messages of the protocol and of grpc.health.v1, with the fields that we use.

Only numbers and types reach the wire. Generated code would tie us to one release of protobuf, and
its names would clash with those of tritonclient in the same process.
"""

from typing import Any

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from ...base.errors import MalformedBodyError

# Each field's number and type. On the wire, a map is a list of entries.
_MESSAGES = {
    "ModelRequest": {"name": (1, "string"), "version": (2, "string")},
    "YesOrNo": {"answer": (1, "bool")},  # the reply of ServerLive, ServerReady and ModelReady
    "ServerMetadataResponse": {
        "name": (1, "string"),
        "version": (2, "string"),
        "extensions": (3, "repeated string"),
    },
    "TensorMetadata": {
        "name": (1, "string"),
        "datatype": (2, "string"),
        "shape": (3, "repeated int64"),
    },
    "ModelMetadataResponse": {
        "name": (1, "string"),
        "versions": (2, "repeated string"),
        "platform": (3, "string"),
        "inputs": (4, "repeated TensorMetadata"),
        "outputs": (5, "repeated TensorMetadata"),
        "properties": (6, "repeated PropertyEntry"),
    },
    "PropertyEntry": {"key": (1, "string"), "value": (2, "string")},
    "InferParameter": {
        "bool_param": (1, "oneof bool"),
        "int64_param": (2, "oneof int64"),
        "string_param": (3, "oneof string"),
        "double_param": (4, "oneof double"),
        "uint64_param": (5, "oneof uint64"),
    },
    "ParametersEntry": {"key": (1, "string"), "value": (2, "InferParameter")},
    "InferTensorContents": {
        "fp32_contents": (6, "repeated float"),
        "bytes_contents": (8, "repeated bytes"),
    },
    "InferInputTensor": {
        "name": (1, "string"),
        "datatype": (2, "string"),
        "shape": (3, "repeated int64"),
        "parameters": (4, "repeated ParametersEntry"),
        "contents": (5, "InferTensorContents"),
    },
    "InferRequestedOutputTensor": {
        "name": (1, "string"),
        "parameters": (2, "repeated ParametersEntry"),
    },
    "ModelInferRequest": {
        "model_name": (1, "string"),
        "model_version": (2, "string"),
        "id": (3, "string"),
        "parameters": (4, "repeated ParametersEntry"),
        "inputs": (5, "repeated InferInputTensor"),
        "outputs": (6, "repeated InferRequestedOutputTensor"),
        "raw_input_contents": (7, "repeated bytes"),
    },
    # A ModelInferRequest, of which only the last tensor's data is read.
    "RequestOutline": {"input": (5, "InputOutline"), "raw": (7, "bytes")},
    "InputOutline": {"contents": (5, "bytes")},
    "ModelInferResponse": {
        "model_name": (1, "string"),
        "model_version": (2, "string"),
        "id": (3, "string"),
        "outputs": (5, "repeated TensorMetadata"),
        "raw_output_contents": (6, "repeated bytes"),
    },
    "HealthCheckRequest": {"service": (1, "string")},
    "HealthCheckResponse": {"status": (1, "int32")},
}


def _build_classes() -> dict[str, Any]:
    file = FileDescriptorProto(name="messages.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, declaration) in fields.items():
            mark, _, kind = declaration.rpartition(" ")
            label = "LABEL_REPEATED" if mark == "repeated" else "LABEL_OPTIONAL"
            field = message.field.add(name=field_name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = FieldDescriptorProto.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(FieldDescriptorProto, f"TYPE_{kind.upper()}")
            if mark == "oneof":
                field.oneof_index = 0
                if not message.oneof_decl:
                    message.oneof_decl.add(name="choice")
    pool = DescriptorPool()
    pool.Add(file)
    return {name: GetMessageClass(pool.FindMessageTypeByName(name)) for name in _MESSAGES}


_CLASSES = _build_classes()


def encode(kind: str, /, **fields: Any) -> bytes:
    return _CLASSES[kind](**fields).SerializeToString()


def decode(kind: str, data: bytes) -> Any:
    try:
        return _CLASSES[kind].FromString(data)
    except DecodeError:
        raise MalformedBodyError(
            "The message is not one that this method takes. "
            "Use a client of the Open Inference Protocol, such as tritonclient.grpc."
        ) from None
