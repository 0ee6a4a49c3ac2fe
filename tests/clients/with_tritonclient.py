"""Calls a server as a user of tritonclient would, and prints what it saw as JSON.

Arguments: the server's URL, the model's name, and a folder with *.png and pixels.npy.
"""

import base64
import json
import sys
from pathlib import Path

import numpy as np
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

url, model, folder = sys.argv[1:]
files = [path.read_bytes() for path in sorted(Path(folder).glob("*.png"))]
images = np.array(files, dtype=object)
texts = np.array([base64.b64encode(file) for file in files], dtype=object)
pixels = np.load(Path(folder) / "pixels.npy")
client = InferenceServerClient(url.removeprefix("http://"))


def tensor(name, array, binary=True):
    made = InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return [made.set_data_from_numpy(array, binary_data=binary)]


def outputs_of(result):
    names = [output["name"] for output in result.get_response()["outputs"]]
    return {name: result.as_numpy(name).tolist() for name in names}


def infer(inputs, **options):
    try:
        return outputs_of(client.infer(model, inputs, **options))
    except InferenceServerException as error:
        return f"{error.status()} {error.message()}"


assert client.get_server_metadata()["name"] == "laplace-serve"
metadata = client.get_model_metadata(model)
version = metadata["versions"][0]
assert client.get_model_metadata(model, version) == metadata
mixed = [
    InferRequestedOutput(name, binary_data=name != "confidence")
    for name in ("label", "confidence", "ood")
]
report = {
    "healthy": [
        client.is_server_live(),
        client.is_server_ready(),
        client.is_model_ready(model),
        client.is_model_ready(model, version),
    ],
    "unknown_is_ready": client.is_model_ready("other"),
    "answers": {
        "files": infer(tensor("image", images)),
        "rows": infer(tensor("image", images[:, None])),
        "base64": infer(tensor("image", texts, binary=False)),
        "pixels": infer(tensor("pixels", pixels)),
        "pixels in JSON": infer(tensor("pixels", pixels, binary=False)),
        "mixed outputs": infer(tensor("image", images), outputs=mixed),
        "pinned": infer(tensor("image", images), model_version=version, priority=1, timeout=10**8),
        "async": outputs_of(client.async_infer(model, tensor("image", images)).get_result()),
    }
    | {
        name: infer(
            tensor("pixels", pixels),
            request_compression_algorithm=name,
            response_compression_algorithm=name,
        )
        for name in ("gzip", "deflate")
    },
    "options": infer(tensor("image", images), parameters={"top_k": 1, "false_flag_rate": 0.9}),
    "one_bad": infer(tensor("image", np.array([b"\x89PNG", files[0]], dtype=object))),
    "nan": [infer(tensor("pixels", pixels * np.nan, binary)) for binary in (True, False)],
}
client.close()
print(json.dumps(report, default=bytes.decode))
