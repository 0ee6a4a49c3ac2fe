"""The Dockerfile's own commands, replayed in a folder by a machine that has no Docker engine."""

import fnmatch
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from string import Template

ROOT = Path(__file__).parents[2]
IMAGE_USER = "10001"
_IMAGE_FOLDERS = re.compile(r"(?<![\w/])/(?=(src|wheels|opt/venv|models|state)\b)")


def stages():
    """For each stage's name, its instructions after those of the stages that it builds on."""
    text = re.sub(r"^\s*#.*\n", "", (ROOT / "Dockerfile").read_text(), flags=re.MULTILINE)
    found, steps = {}, []
    for line in filter(None, text.replace("\\\n", "").splitlines()):
        word, rest = line.split(maxsplit=1)
        if word == "FROM":
            parent, _, name = rest.split()
            steps = found[name] = list(found.get(parent, []))
        else:
            steps.append((word, rest))
    return found


def last(target, instruction):
    return dict(stages()[target])[instruction]


def environment(target):
    pairs = (pair for word, rest in stages()[target] if word == "ENV" for pair in rest.split())
    return dict(pair.split("=", 1) for pair in pairs)


def command(target, instruction):
    """The words of a CMD, ENTRYPOINT or HEALTHCHECK."""
    text = last(target, instruction)
    return json.loads(text[text.index("[") :])


class Image:
    """A target, built under `root`. Where the tests run as root, it runs as the image's USER."""

    def __init__(self, target, root):
        self.target, self.root = target, root
        self.user = {}
        if os.geteuid() == 0:
            user, group = map(int, last(target, "USER").split(":"))
            self.user = {"user": user, "group": group, "extra_groups": []}
        root.chmod(0o755)
        (root / "bin").mkdir()
        (root / "bin/python").symlink_to(_python_for(self.user))
        self.env = {"PATH": f"{root / 'bin'}:{os.defpath}", "HOME": "/nonexistent"}
        self._folder = root
        for word, rest in stages()["wheel"] + stages()[target]:
            self._replay(word, _IMAGE_FOLDERS.sub(f"{root}/", rest))

    def start(self, words, env, **options):
        return subprocess.Popen(words, env=self.env | env, cwd="/", **self.user, **options)

    def _replay(self, word, rest):
        if word == "WORKDIR":
            self._folder = Path(rest)
            self._folder.mkdir()
        elif word in ("ENV", "ARG"):
            for name, value in (pair.split("=", 1) for pair in rest.split()):
                self.env[name] = Template(value.strip('"')).substitute(self.env)
        elif word == "COPY" and not rest.startswith("--from"):  # The stages share one root here.
            *names, destination = rest.split()
            for name in names:
                _copy_from_context(name, self._folder / destination)
        elif word == "RUN":
            script = re.sub(r"^--mount=\S+", "", rest)
            if not self.user:
                script = script.replace(f"-o {IMAGE_USER} -g {IMAGE_USER}", "")
            # This machine's pip settings apply. Compiling every module would only take time.
            env = os.environ | self.env | {"HOME": str(Path.home()), "PIP_COMPILE": "false"}
            subprocess.run(["sh", "-c", script], cwd=self._folder, env=env, check=True, umask=0o022)


def _copy_from_context(name, destination):
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    matching = [rule for rule in rules if fnmatch.fnmatch(name, rule.removeprefix("!"))]
    assert not matching or matching[-1].startswith("!"), f".dockerignore leaves out {name}"
    if (ROOT / name).is_dir():
        shutil.copytree(ROOT / name, destination, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        shutil.copy(ROOT / name, destination)


def _python_for(user):
    """This Python, or the system's where this one lies in root's home."""
    own = Path(sys.executable).resolve()
    is_private = any(not folder.stat().st_mode & 0o001 for folder in own.parents)
    return Path("/usr/bin/python3") if user and is_private else own
