"""As with_tritonclient.py, over gRPC. The first argument is the server's host:port."""

import json
import sys
from pathlib import Path

import numpy as np
from tritonclient.grpc import InferenceServerClient, InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

address, model, folder = sys.argv[1:]
files = [path.read_bytes() for path in sorted(Path(folder).glob("*.png"))]
images = np.array(files, dtype=object)
pixels = np.load(Path(folder) / "pixels.npy")
client = InferenceServerClient(address)


def infer(name, array, **options):
    tensor = InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    try:
        result = client.infer(model, [tensor.set_data_from_numpy(array)], request_id="7", **options)
    except InferenceServerException as error:
        return f"{error.status().removeprefix('StatusCode.')} {error.message()}"
    reply = result.get_response()
    assert (reply.id, reply.model_name, reply.model_version) == ("7", model, version)
    return {output.name: result.as_numpy(output.name).tolist() for output in reply.outputs}


assert client.get_server_metadata().name == "laplace-serve"
metadata = client.get_model_metadata(model)
version = metadata.versions[0]
assert client.get_model_metadata(model, version) == metadata
assert [(each.name, each.datatype, each.shape) for each in metadata.inputs] == [
    ("image", "BYTES", [-1])
]
some = [InferRequestedOutput(name) for name in ("ood", "confidence", "label")]
report = {
    "healthy": [
        client.is_server_live(),
        client.is_server_ready(),
        client.is_model_ready(model),
        client.is_model_ready(model, version),
    ],
    "unknown_is_ready": client.is_model_ready("other"),
    "answers": {
        "files": infer("image", images),
        "rows": infer("image", images[:, None]),
        "pixels": infer("pixels", pixels),
        "some outputs": infer("image", images, outputs=some),
        "pinned": infer("image", images, model_version=version, priority=1, timeout=10**8),
        "gzip": infer("pixels", pixels, compression_algorithm="gzip"),
    },
    "options": infer("image", images, parameters={"top_k": 1, "false_flag_rate": 0.9}),
    "one_bad": infer("image", np.array([b"\x89PNG", files[0]], dtype=object)),
    "nan": [infer("pixels", pixels * factor) for factor in (np.nan, np.inf)],
}
client.close()
print(json.dumps(report, default=bytes.decode))
