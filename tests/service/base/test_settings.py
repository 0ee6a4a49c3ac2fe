import inspect
from pathlib import Path

import pytest

from laplace_serve.cli.serve import serve
from laplace_serve.models.base.errors import SettingsError
from laplace_serve.service import create_app
from laplace_serve.service.base.settings import Settings, load_settings
from laplace_serve.service.inference import scheduler


def test_an_option_beats_the_environment_which_beats_the_default(monkeypatch):
    monkeypatch.setenv("LAPLACE_SERVE_BUNDLE", "from-environment")
    monkeypatch.setenv("LAPLACE_SERVE_PORT", "1")
    monkeypatch.setenv("LAPLACE_SERVE_MAX_BODY_BYTES", "2MiB")
    monkeypatch.setenv("LAPLACE_SERVE_WORKERS", "")
    settings = load_settings(bundle=None, port=2)
    assert (settings.bundle, settings.port) == (Path("from-environment"), 2)
    assert (settings.max_body_bytes, settings.workers) == (2 * 2**20, None)


def test_the_variables_of_kubernetes_services_are_ignored(monkeypatch):
    for service in ("LAPLACE_SERVE", "LAPLACE_SERVE_CANARY"):
        for name, value in {
            "PORT": "tcp://127.0.0.1:80",
            "SERVICE_HOST": "127.0.0.1",
            "SERVICE_PORT": "80",
            "SERVICE_PORT_HTTP": "80",
            "PORT_80_TCP": "tcp://127.0.0.1:80",
            "PORT_80_TCP_PROTO": "tcp",
            "PORT_80_TCP_PORT": "80",
            "PORT_80_TCP_ADDR": "127.0.0.1",
        }.items():
            monkeypatch.setenv(f"{service}_{name}", value)
    monkeypatch.setenv("LAPLACE_SERVE_GRPC_PORT", "tcp://127.0.0.1:80")
    assert load_settings(bundle="b").port == 8000
    assert load_settings(bundle="b").grpc_port is None


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("LAPLACE_SERVE_MAX_PIXEL", "9", r"Did you mean LAPLACE_SERVE_MAX_PIXELS\?"),
        ("LAPLACE_SERVE_SAMPLE_RATE", "0.02", "SAMPLE_RATE is set.* Add --flagged-dir"),
        ("LAPLACE_SERVE_PORT", "http", "LAPLACE_SERVE_PORT is 'http'"),
        ("LAPLACE_SERVE_REQUEST_TIMEOUT", "inf", "finite"),
        ("LAPLACE_SERVE_MAX_BODY_BYTES", "0", "greater than 0"),
    ],
)
def test_a_wrong_variable_is_named(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(SettingsError, match=message):
        load_settings(bundle="b")


def test_a_missing_bundle_and_a_wrong_option_are_named():
    with pytest.raises(SettingsError, match=r"serve BUNDLE.*--batch-size is 0"):
        load_settings(batch_size=0)


def test_every_setting_is_an_option_and_a_keyword():
    names = Settings.model_fields.keys()
    assert inspect.signature(serve).parameters.keys() - {"context"} == names - {"api_keys"}
    assert inspect.signature(create_app).parameters.keys() == names


@pytest.mark.parametrize(
    ("cpus", "options", "on_gpu", "workers", "engine_workers"),
    [
        (1, {}, False, 2, 1),
        (8, {}, False, 8, 8),
        (8, {"engine_threads": 4}, False, 8, 2),
        (8, {"workers": 3}, False, 3, 3),
        (8, {}, True, 10, 2),
        (16, {}, True, 20, 4),
    ],
)
def test_threads_follow_the_cpu_limit(monkeypatch, cpus, options, on_gpu, workers, engine_workers):
    monkeypatch.setattr(scheduler, "available_cpus", lambda: cpus)
    plan = scheduler.Capacity.plan(load_settings(bundle="b", **options), on_gpu=on_gpu)
    assert (plan.workers, plan.engine_workers) == (workers, engine_workers)
