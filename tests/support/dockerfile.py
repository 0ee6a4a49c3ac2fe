"""What the Dockerfile declares for each target."""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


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
