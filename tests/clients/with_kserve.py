"""Calls a server as a user of kserve would, and prints what it saw as JSON.

Arguments: the server's URL, the model's name, and a folder with *.png and pixels.npy.
"""

import asyncio
import base64
import json
import sys
from pathlib import Path

import httpx
import numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.infer_type import RequestedOutput

url, model, folder = sys.argv[1:]
files = [path.read_bytes() for path in sorted(Path(folder).glob("*.png"))]
images = np.array(files, dtype=object)
texts = np.array([base64.b64encode(file) for file in files], dtype=object)
pixels = np.load(Path(folder) / "pixels.npy")
client = InferenceRESTClient(RESTConfig(protocol="v2"))


async def infer(name, array, binary=True, **options):
    tensor = InferInput(name, list(array.shape), "FP32" if name == "pixels" else "BYTES")
    tensor.set_data_from_numpy(array, binary_data=binary)
    try:
        reply = await client.infer(url, InferRequest(model, [tensor], **options), model_name=model)
    except httpx.HTTPStatusError as error:
        return f"{error.response.status_code} {error}"
    return {output.name: output.as_numpy().tolist() for output in reply.outputs}


async def main():
    mixed = [
        RequestedOutput(name, {"binary_data": name != "confidence"})
        for name in ("label", "confidence", "ood")
    ]
    report = {
        "healthy": [
            await client.is_server_live(url),
            await client.is_server_ready(url),
            await client.is_model_ready(url, model),
        ],
        "unknown_is_ready": await client.is_model_ready(url, "other"),
        "answers": {
            "files": await infer("image", images),
            "base64": await infer("image", texts, binary=False),
            "base64 in binary": await infer("image", texts),
            "pixels": await infer("pixels", pixels),
            "pixels in JSON": await infer("pixels", pixels, binary=False),
            "mixed outputs": await infer("image", images, request_outputs=mixed),
            "binary outputs": await infer("image", images, parameters={"binary_data_output": True}),
        },
        "options": await infer("image", images, parameters={"top_k": 1, "false_flag_rate": 0.9}),
        "one_bad": await infer("image", np.array([b"\x89PNG", files[0]], dtype=object)),
        "nan": [await infer("pixels", pixels * np.nan, binary) for binary in (True, False)],
    }
    await client.close()
    print(json.dumps(report, default=bytes.decode))


asyncio.run(main())
