import os
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from support import dockerfile
from support.containers import parsed, seconds_to_stop, settings_of
from support.dockerfile import ROOT

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
SERVERS = ["laplace-serve", "laplace-serve-gpu"]


def mounts(name):
    """For each place in the container: its source, and whether it can be written."""
    volumes = (volume.split(":") for volume in SERVICES[name]["volumes"])
    return {Path(place): (source, mode != ["ro"]) for source, place, *mode in volumes}


def behind(name, path):
    """The source that a path in the container comes from, and the path within it."""
    ((place, (source, _)),) = (
        mount for mount in mounts(name).items() if Path(path).is_relative_to(mount[0])
    )
    return Path(source) / Path(path).relative_to(place)


def server_settings(name):
    target = SERVICES[name]["build"]["target"]
    variables = dockerfile.environment(target) | SERVICES[name]["environment"]
    return settings_of(dockerfile.command(target, "CMD"), variables)


@pytest.fixture(scope="module")
def compose():
    for words in (["docker", "compose"], ["docker-compose"]):
        ask = [*words, "version"]
        if shutil.which(words[0]) and subprocess.run(ask, capture_output=True).returncode == 0:
            return words
    lack = pytest.fail if os.environ.get("CI") else pytest.skip
    return lack("needs Docker Compose, though no engine")


def test_compose_accepts_the_file_with_its_profiles(compose):
    words = [*compose, "--profile", "gpu", "--profile", "traffic", "config"]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert yaml.safe_load(done.stdout)["services"].keys() == SERVICES.keys()


@pytest.mark.parametrize("name", SERVICES)
def test_the_files_that_a_service_mounts_exist(name):
    sources = [source for source, _ in mounts(name).values() if source.startswith("./")]
    assert [source for source in sources if not (ROOT / source).exists()] == []


@pytest.mark.parametrize("name", SERVERS)
def test_a_server_takes_the_demos_bundle_and_has_time_to_drain(name):
    settings, demo = server_settings(name), parsed(SERVICES["demo"]["command"])
    assert not demo["serve"]
    assert behind(name, settings.bundle) == behind("demo", demo["out"]) / "bundle"
    assert mounts(name)[settings.state_dir][1]
    assert settings.host == "0.0.0.0"
    assert SERVICES[name]["ports"][0].endswith(f":{settings.port}")
    assert seconds_to_stop(settings) < int(SERVICES[name]["stop_grace_period"].removesuffix("s"))


def test_the_gpu_server_never_settles_for_the_cpu_or_shares_a_state_folder():
    assert server_settings("laplace-serve-gpu").device == "cuda"
    assert len({behind(name, server_settings(name).state_dir) for name in SERVERS}) == 2


def test_the_traffic_service_sends_the_demos_images_to_the_server():
    traffic = SERVICES["traffic"]
    script = runpy.run_path(str(ROOT / behind("traffic", traffic["entrypoint"][1])))
    options = script["make_parser"]().parse_args(traffic["command"])
    out = parsed(SERVICES["demo"]["command"])["out"]
    assert behind("traffic", options.data) == behind("demo", out) / "test.npz"
    assert options.url == f"http://laplace-serve:{server_settings('laplace-serve').port}"


def test_grafanas_home_is_the_mounted_dashboard():
    variables = SERVICES["grafana"]["environment"]
    home = variables["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert (ROOT / behind("grafana", home)).is_file()
