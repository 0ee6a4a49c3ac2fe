"""The manual leaves the options to `--help`, so each must explain itself there."""

import re
from collections import Counter

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from laplace_serve.cli.main import app

COMMANDS = get_command(app).commands
# How a text starts that leans on the one above it, or that only names a thing.
FRAGMENT = re.compile(r"(That|Those|The same|Likewise|And|Or|Of|For its|At its)\b")


def is_sentence(text):
    return bool(re.fullmatch(r"[A-Z]\S*( \S+){3,}\.", text)) and not FRAGMENT.match(text)


def test_fragments_are_told_from_sentences():
    assert is_sentence("Listen on this port.")
    fragments = ("", "The same.", "That parse, decode and reply.", "auto, cpu or cuda:N.")
    assert not any(map(is_sentence, (*fragments, "Listen on this port")))


@pytest.mark.parametrize("name", COMMANDS)
def test_each_option_has_a_sentence_of_its_own(name):
    texts = {
        each.name: (each.help or "").partition("[default: ")[0].strip()
        for each in COMMANDS[name].params
    }
    assert {option: text for option, text in texts.items() if not is_sentence(text)} == {}
    assert [text for text, count in Counter(texts.values()).items() if count > 1] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_a_narrow_terminal_shows_a_few_options_first_and_every_text_whole(name):
    shown = CliRunner().invoke(app, [name, "--help"], terminal_width=80).stdout
    first = shown.partition("\nOptions:\n")[2].partition("\n\n")[0]
    assert 1 <= len(re.findall(r"^  --", first, re.MULTILINE)) <= 10
    # A line may break at a hyphen.
    unwrapped = "".join(shown.split())
    assert all("".join(each.help.split()) in unwrapped for each in COMMANDS[name].params)
    assert all(len(line) <= 80 for line in shown.splitlines() if not line.startswith("  --"))
