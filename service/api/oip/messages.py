"""The JSON messages of the protocol. Requests are checked against these; OpenAPI shows them all."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

HEADER_LENGTH = "Inference-Header-Content-Length"

Size = Annotated[int, Field(ge=0, le=2**53)]
# Checked as under /v1, by `read_options`.
Option = Annotated[Any, Field(json_schema_extra={"type": ["number", "string", "null"]})]


class _Strict(BaseModel):
    # Clients and gateways add fields of their own, such as kserve's `model_name`.
    model_config = ConfigDict(strict=True, extra="allow")


class InputParameters(_Strict):
    binary_data_size: Size | None = Field(None, description="Bytes after the JSON, for `data`.")


class Input(_Strict):
    name: Literal["image", "pixels"]
    datatype: Literal["BYTES", "FP32"]
    shape: list[Size] = Field(min_length=1, max_length=8)
    # Not `list`, which would have pydantic copy millions of numbers.
    data: Any = Field(
        None,
        description="Flat or nested: base64 files for `image`, numbers for `pixels`.",
        json_schema_extra={"type": ["array", "null"]},
    )
    parameters: InputParameters | None = None


class OutputParameters(_Strict):
    binary_data: bool | None = Field(None, description="Overrides `binary_data_output`.")


class RequestedOutput(_Strict):
    name: str
    parameters: OutputParameters | None = None


class RequestParameters(_Strict):
    binary_data_output: bool | None = Field(None, description="Send outputs as binary tensors.")
    top_k: Option = Field(None, description="How many classes `top` lists.")
    false_flag_rate: Option = Field(None, description="In place of the bundle's own.")
    source: Option = Field(None, description="The camera or client. It picks the head.")


class InferenceRequest(_Strict):
    id: Annotated[str, Field(max_length=1024)] | None = None
    inputs: list[Input] = Field(min_length=1, max_length=1)
    outputs: Annotated[list[RequestedOutput], Field(max_length=64)] | None = None
    parameters: RequestParameters | None = None


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]


class OutputTensor(TensorMetadata):
    data: list[Any] = Field([], description="Left out of a binary tensor.")
    parameters: dict[str, int] = Field({}, description="`binary_data_size` of a binary tensor.")


class InferenceReply(BaseModel):
    model_name: str
    model_version: str
    id: str = Field("", description="The request's, if it had one.")
    outputs: list[OutputTensor]


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str] = Field(description="The serving version first.")
    platform: str
    inputs: list[TensorMetadata] = Field(description="What a request must hold.")
    alternative_inputs: list[TensorMetadata] = Field(
        description="Each may be sent in place of `inputs`. The protocol has no such field."
    )
    outputs: list[TensorMetadata]
    properties: dict[str, str] = Field(
        description="In JSON: `classes` by `class_index`, and `heads`: their versions by source."
    )


class ModelReadiness(BaseModel):
    name: str
    ready: bool
