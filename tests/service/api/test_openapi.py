"""Schemathesis makes requests from the OpenAPI description, and holds the replies to it."""

import os
import subprocess
import sys
from pathlib import Path

from support.server import running_server

SCHEMATHESIS = Path(sys.executable).with_name("schemathesis")
EXAMPLES = os.environ.get("LAPLACE_TEST_EXAMPLES", "10")


def test_every_route_answers_as_it_is_described(tiny_bundle, tmp_path):
    (tmp_path / "schemathesis.toml").write_text(
        # No schema can say which bytes are an image, so data that fits one may still be refused.
        '[checks]\npositive_data_acceptance.enabled = false\n[parameters]\n"path.name" = "toy"\n'
    )
    with running_server(tiny_bundle, "--state-dir", tmp_path / "state") as server:
        options = ["--seed", "0", "--max-examples", EXAMPLES, "--generation-database", "none"]
        outcome = subprocess.run(
            [SCHEMATHESIS, "run", f"{server.url}/openapi.json", "--no-color", *options],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert outcome.returncode == 0, outcome.stdout + outcome.stderr
        assert "Traceback" not in server.output()
