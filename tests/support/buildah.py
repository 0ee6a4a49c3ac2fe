"""The Dockerfile, built and run by buildah: no daemon, no registry, and a storage of its own."""

import json
import os
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

BASE = "localhost/stand-in"


@dataclass
class Buildah:
    program: str
    folder: Path

    def words(self, *arguments):
        storage = ("--root", self.folder / "storage", "--runroot", self.folder / "run")
        # chroot needs no container runtime. The builder keeps its cache mounts in TMPDIR.
        variables = ("BUILDAH_ISOLATION=chroot", f"TMPDIR={self.folder}")
        return [str(word) for word in ("env", *variables, self.program, *storage, *arguments)]

    def __call__(self, *arguments):
        done = subprocess.run(self.words(*arguments), capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr
        return done.stdout.strip()

    def build(self, target, context, stand_in):
        """Build on the folder `stand_in`, which the Makefile fills, in place of Python's image."""
        base = self("from", "scratch")
        self("add", base, stand_in / "rootfs.tar", "/")
        variables = (f"PATH={os.defpath}:/usr/sbin", "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/index")
        self("config", *(f"--env={each}" for each in variables), base)
        self("commit", "--rm", base, BASE)
        self(
            *("build", "--format=docker", "--pull-never", f"--build-arg=PYTHON_IMAGE={BASE}"),
            *(f"--volume={stand_in / 'wheels'}:/index:ro", f"--target={target}"),
            *(f"--tag=localhost/{target}", context),
        )
        return f"localhost/{target}"

    def clear(self):
        self("rm", "--all")
        self("rmi", "--all", "--force")


class Container:
    """Every command runs as the image's user, with its variables, on this machine's network."""

    def __init__(self, buildah, image, volumes):
        self._buildah = buildah
        self.config = json.loads(buildah("inspect", "--type=image", image))["Docker"]["config"]
        mounts = (f"--volume={folder}:{place}" for place, folder in volumes.items())
        self._name = buildah("from", "--pull-never", *mounts, image)

    def run(self, *words, env=None):
        return subprocess.run(self._words(words, env), capture_output=True, text=True, timeout=400)

    @contextmanager
    def start(self, words, env):
        """buildah's process, which ends with the exit status of the command."""
        with psutil.Popen(self._words(words, env), stdin=subprocess.DEVNULL) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    for each in (*process.children(recursive=True), process):
                        with suppress(psutil.NoSuchProcess):
                            each.kill()

    def _words(self, words, env):
        variables = (f"--env={name}={value}" for name, value in (env or {}).items())
        return self._buildah.words("run", *variables, self._name, "--", *words)
