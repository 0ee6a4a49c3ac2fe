"""What the pages link to and name exists: other pages, files, options and error codes."""

import os
import re
from functools import cache
from pathlib import Path

import pytest
from typer.main import get_command

from laplace_serve.cli.main import app
from laplace_serve.service.base.errors import ServiceError

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BENCHMARKS = [ROOT / "benchmarks/README.md", *sorted(ROOT.glob("benchmarks/*/README.md"))]
PAGES = [*MANUAL, *BENCHMARKS, ROOT / "CHANGELOG.md"]
NAMED_PAGE = rb"\b(?:docs|benchmarks)/[\w/-]+\.md(?:#[\w-]+)?"
GENERATED = ("__pycache__", "build", "laplace-demo", "paper-runs")


@cache
def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.S | re.M)


def anchors(page):
    """Those that GitHub makes from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def resolves(link, origin):
    path, _, anchor = link.partition("#")
    target = origin.parent / path if path else origin
    return target.exists() and (not anchor or anchor in anchors(target))


def repository_files():
    for folder, children, names in os.walk(ROOT):
        children[:] = [
            name
            for name in children
            if name in (".ci", ".github")
            or not (name.startswith(".") or name.endswith(".egg-info") or name in GENERATED)
        ]
        yield from (Path(folder, name) for name in names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not resolves(link, page)] == []
    assert len(set(anchors(page))) == len(anchors(page)), "Two headings share an anchor."


def test_pages_named_anywhere_in_the_repository_exist():
    broken = [
        (str(file.relative_to(ROOT)), link.decode())
        for file in repository_files()
        for link in re.findall(NAMED_PAGE, file.read_bytes())
        if not resolves(link.decode(), ROOT / "README.md")
    ]
    assert broken == []


@pytest.mark.parametrize("pages", [MANUAL, BENCHMARKS], ids=["manual", "benchmarks"])
def test_the_index_lists_every_page(pages):
    index, *others = pages
    links = [page.relative_to(index.parent).as_posix() for page in others]
    assert [link for link in links if f"({link})" not in prose(index)] == []


def test_the_architecture_names_only_files_that_exist():
    missing = []
    for section in re.split(r"^#+ ", prose(ROOT / "docs/architecture.md"), flags=re.M):
        names = re.findall(r"`(\w[\w/]*(?:/|\.py))`", section)
        # A name starts at the top, or at a folder that its section names.
        folders = [ROOT, *(ROOT / name for name in names)]
        missing += [name for name in names if not any((each / name).exists() for each in folders)]
    assert missing == []


def test_the_manual_names_only_options_that_exist():
    options = {
        name: {"--help"}
        | {flag for each in command.params for flag in each.opts + each.secondary_opts}
        for name, command in get_command(app).commands.items()
    }
    unknown = []
    for page in MANUAL:
        text = page.read_text("utf-8").replace("\\\n", "")
        for name, rest in re.findall(rf"(?:laplace-serve |`)({'|'.join(options)}) ([^`\n]*)", text):
            unknown += set(re.findall(r"--[\w-]+", rest)) - options[name]
        # Alone in backticks, it may be any command's. `--gpus` is Docker's.
        known = set().union(*options.values(), ["--gpus"])
        unknown += set(re.findall(r"`(--[\w-]+)[` ]", prose(page))) - known
    assert unknown == []


def test_every_error_code_is_listed_with_its_status():
    import laplace_serve.service.server.app  # noqa: F401 - It defines every error.

    def kinds(error):
        yield error
        for each in error.__subclasses__():
            yield from kinds(each)

    rows = re.findall(r"^\| (\d+) \| (.*)", prose(ROOT / "docs/http.md"), re.M)
    missing = {
        kind.code
        for kind in kinds(ServiceError)
        if not any(str(kind.status) == row and f"`{kind.code}`" in codes for row, codes in rows)
    }
    # Nobody is there to get the first, and the second is a job's error, which has no status.
    assert missing == {"client_left", "crashed"}
