"""Readers for `Unread` that misbehave. Decoder processes import them, so they need little."""

import os
import signal
import time
from pathlib import Path


def die(_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_once(file):
    if not (mark := Path(f"{file}.tried")).exists():
        mark.touch()
        die(file)
    return Path(file).read_bytes()


def die_on_poison(file):
    return die(file) if "poison" in Path(file).name else Path(file).read_bytes()


def hang(file):
    Path(file).touch()
    time.sleep(600)


def fail(file):
    raise KeyError(file)
