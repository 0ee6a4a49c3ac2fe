"""As with_kserve.py, over gRPC. The first argument is the server's host:port."""

import asyncio
import json
import sys
from pathlib import Path

import grpc
import numpy as np
from kserve import InferenceGRPCClient, InferInput, InferRequest

address, model, folder = sys.argv[1:]
files = [path.read_bytes() for path in sorted(Path(folder).glob("*.png"))]
images = np.array(files, dtype=object)
pixels = np.load(Path(folder) / "pixels.npy")


async def infer(client, name, data, **options):
    """An array goes as raw contents, and a list as the tensor's own."""
    shape = list(pixels.shape) if name == "pixels" else [len(data)]
    tensor = InferInput(name, shape, "FP32" if name == "pixels" else "BYTES", data)
    try:
        reply = await client.infer(InferRequest(model, [tensor], **options))
    except grpc.RpcError as error:
        return f"{error.code().name} {error.details()}"
    return {output.name: output.as_numpy().tolist() for output in reply.outputs}


async def main():
    async with InferenceGRPCClient(address) as client:
        options = {"top_k": 1, "false_flag_rate": "0.9"}  # It sends no floats.
        nan = pixels * np.nan
        report = {
            "healthy": [
                await client.is_server_live(),
                await client.is_server_ready(),
                await client.is_model_ready(model),
            ],
            "unknown_is_ready": await client.is_model_ready("other"),
            "answers": {
                "files": await infer(client, "image", images),
                "files in contents": await infer(client, "image", files),
                "pixels": await infer(client, "pixels", pixels),
                "pixels in contents": await infer(client, "pixels", pixels.ravel().tolist()),
            },
            "options": await infer(client, "image", images, parameters=options),
            "one_bad": await infer(client, "image", [b"\x89PNG", files[0]]),
            "nan": [await infer(client, "pixels", each) for each in (nan, nan.ravel().tolist())],
        }
    print(json.dumps(report, default=bytes.decode))


asyncio.run(main())
