import shlex
import sys
from pathlib import Path

import numpy as np

from support.server import running_server, wait_until
from support.toy import fit_toy, png, toy_images

# The real command, with a toy bundle in place of the training.
DEMO = """
import sys
from pathlib import Path
import numpy as np
from laplace_serve.calibration_jobs import demo
from laplace_serve.cli.main import main
from laplace_serve.models.bundle.bundle import read_manifest

bundle = Path(sys.argv[2])
example, (images, labels) = bundle.with_name("an example.png"), np.load(f"{bundle}.npz").values()
cameras = {"digits": images}, labels, images, images // 3
made = demo.Demo(bundle, read_manifest(bundle), [example], *cameras, bundle)
demo.prepare_demo = lambda *_: made
sys.argv[1:3] = ["demo", "--out", str(bundle.parent)]
main()
"""


def test_the_demo_leaves_a_server_with_a_camera_to_repair_that_answers_its_curl_line(tmp_path):
    bundle = fit_toy(tmp_path)
    (tmp_path / "an example.png").write_bytes(png(toy_images(1)[0][0]))
    np.savez(f"{bundle}.npz", *toy_images(240))
    with running_server(bundle, command=(sys.executable, "-c", DEMO)) as server:
        line = wait_until(lambda: server.output().partition("curl -F ")[2].partition("\n")[0])
        upload, url = shlex.split(line)
        image = Path(upload.removeprefix("file=@")).read_bytes()
        gate, dock = server.client.get("/v1/overview").json()["models"][0]["sources"]
        assert (gate["source"], gate["next_step"]["kind"]) == ("gate", "label")
        assert (dock["guard"], dock["labels"]) == ("trusted", 180)
        assert url == f"{server.url}/v1/predict"
        assert server.client.post(url, files={"file": image}).status_code == 200
