"""The check of the surface fails on a change that no upgrade step names, and only then."""

import pytest

from support.release import LATEST, recorded
from support.surface import REQUIRED, assert_kept

RELEASED = {fact for facts in recorded("surface", LATEST).values() for fact in facts}
CHANGELOG = """# Changelog

## Unreleased

### What users gain

- {gain}

### Upgrade steps

- Upgrade the servers first, then run `fit` and `score` again.

#### A group

- {step}

## {latest}

### Upgrade steps

- {earlier}
"""


@pytest.fixture
def changelog(tmp_path):
    def write(gain="", step="", earlier=""):
        file = tmp_path / "CHANGELOG.md"
        file.write_text(CHANGELOG.format(gain=gain, step=step, earlier=earlier, latest=LATEST))
        return file

    return write


@pytest.mark.parametrize(
    ("removed", "step", "near_miss"),
    [
        ("withdraw", "Use `promote --undo` for `withdraw`.", "Do not withdraw."),
        ("fit --link", "Leave `--link`\n  out of `fit`.", "Leave out `score --link`."),
        ("fit --link mc", "Replace `fit --link mc`.", "Replace `fit --link probit`."),
        ("Client.cancel_job", "`Client.cancel_job()` is gone.", "`Client.cancel_jobs()` is gone."),
        ("Predictor.load threads", "Drop `Predictor.load(threads=)`.", "Drop `fit(threads=)`."),
        ("DELETE /v1/jobs/{id}", "Drop `DELETE /v1/jobs/{id}`.", "Drop `GET /v1/jobs/{id}`."),
        ("GET /v1/jobs query:offset", "Drop `GET /v1/jobs?offset=`.", "Drop `offset`."),
        (".ood_rate_limit", "Read `limit` for `ood_rate_limit`.", "Read `ood_rate`."),
        ("laplace_serve_queue_bytes", "Drop `laplace_serve_queue_bytes`.", "Drop `queue`."),
        ("LaplaceServeSlow", "Route `LaplaceServeSlow` no more.", "Route `severity`."),
    ],
)
def test_a_name_may_go_only_with_its_upgrade_step(changelog, removed, step, near_miss):
    left = {fact for fact in RELEASED if removed not in fact}
    assert_kept(left, RELEASED, changelog(step=step))
    for texts in ({"step": near_miss}, {"gain": step, "earlier": step}):
        with pytest.raises(AssertionError, match="Gone: "):
            assert_kept(left, RELEASED, changelog(**texts))


def test_a_step_covers_only_what_it_names(changelog):
    left = RELEASED - {"fit --like", "fit --cache"}
    with pytest.raises(AssertionError, match="Gone: fit --cache") as fault:
        assert_kept(left, RELEASED, changelog(step="Drop `fit --like`."))
    assert "--like" not in str(fault.value)


@pytest.mark.parametrize(
    ("released", "demand"),
    [
        ("fit", "fit --new"),
        ("score", "score argument 2"),
        ("laplace_serve.models.Predictor.load", "laplace_serve.models.Predictor.load new"),
        ("GET /v1/jobs", "GET /v1/jobs query:new"),
        ("POST /a takes application/json", "POST /a takes application/json $.new"),
        ("POST /a takes application/json $.all", "POST /a takes application/json $.all[].new"),
    ],
)
def test_only_what_is_new_may_require_more_without_a_step(changelog, released, demand):
    facts = ["other", released, demand + REQUIRED]
    assert_kept(facts, ["other"], changelog())
    assert_kept(facts, [released], changelog(step=f"Give `{demand}`."))
    with pytest.raises(AssertionError, match="New: "):
        assert_kept(facts, [released], changelog())
