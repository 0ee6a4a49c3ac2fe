"""`activate` writes only what a server can follow."""

from dataclasses import replace

import pytest

from laplace_serve.cli.release import activate
from laplace_serve.models.base.errors import LaplaceServeError
from laplace_serve.models.bundle.bundle import read_bundle, write_bundle
from support.repository import damage, write_version


def test_previous_leaves_a_bundle_that_was_damaged_while_it_served(tiny_bundle, tmp_path):
    for number in (1, 2):
        write_version(tiny_bundle, tmp_path / f"v{number}", number)
    damage(tmp_path / "v2")
    activate(tmp_path, previous=True)
    assert (tmp_path / "active").read_text() == "v1\n"


def test_a_repository_gets_no_active_file(tiny_bundle, tmp_path, capsys):
    write_version(tiny_bundle, tmp_path / "named/toy", 1)
    for root in ("nested", "unlike"):
        write_version(tiny_bundle, tmp_path / root / "cats", 1)
    write_version(tiny_bundle, tmp_path / "nested/dogs/v1", 2)
    bundle = read_bundle(tiny_bundle)
    manifest = bundle.manifest.model_copy(update={"classes": ("pug", "husky", "collie")})
    write_bundle(replace(bundle, manifest=manifest), tmp_path / "unlike/dogs")
    for root, name in [("named", "toy"), ("nested", "cats"), ("unlike", "cats")]:
        with pytest.raises(LaplaceServeError, match="looks like a repository"):
            activate(tmp_path / root, name)
        activate(tmp_path / root)  # The guess may be wrong, and a list does no harm.
        assert name in capsys.readouterr().out
    assert not list(tmp_path.rglob("active"))
