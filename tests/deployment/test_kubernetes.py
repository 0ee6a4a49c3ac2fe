from pathlib import Path

import pytest
import yaml

from laplace_serve.models.io.stores import url_of
from support import dockerfile
from support.containers import parsed, seconds_to_stop, settings_of
from support.server import running_server
from support.toy import png, toy_images

FOLDER = dockerfile.ROOT / "docker" / "kubernetes"
KUSTOMIZATION = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())
FILES = [*KUSTOMIZATION["resources"], "fit-job.yaml", "service-monitor/service-monitor.yaml"]
OBJECTS = {
    (each["kind"], each["metadata"].get("name", "fit")): each
    for file in FILES
    for each in yaml.safe_load_all((FOLDER / file).read_text())
}
LIVE, JOBS = "laplace-serve", "laplace-serve-jobs"
PODS = {
    name: each["spec"]["template"]
    for (kind, name), each in OBJECTS.items()
    if kind in ("Deployment", "Job")
}
SECRET = "a-key-for-this-test"


def spec(kind, name=LIVE):
    return OBJECTS[kind, name]["spec"]


def container(name):
    (only,) = PODS[name]["spec"]["containers"]
    return only


def variables(name):
    maps = {each["name"]: each["literals"] for each in KUSTOMIZATION["configMapGenerator"]}
    used = (use["configMapRef"] for use in container(name)["envFrom"] if "configMapRef" in use)
    shared = [line for each in used for line in maps[each["name"]]]
    own = {each["name"]: each.get("value", SECRET) for each in container(name)["env"]}
    return dict(line.split("=", 1) for line in shared) | own


def server_settings(name):
    return settings_of(container(name)["args"], dockerfile.environment("cpu") | variables(name))


def claim_behind(name, path):
    mounts = container(name)["volumeMounts"]
    (mount,) = (each for each in mounts if Path(path).is_relative_to(each["mountPath"]))
    (volume,) = (each for each in PODS[name]["spec"]["volumes"] if each["name"] == mount["name"])
    return volume["persistentVolumeClaim"]["claimName"]


def pods_selected(labels):
    return [
        name for name, pod in PODS.items() if labels.items() <= pod["metadata"]["labels"].items()
    ]


def test_no_file_is_left_out():
    assert {file.name for file in FOLDER.glob("*.yaml")} <= {*FILES, "kustomization.yaml"}


@pytest.mark.parametrize("name", PODS)
def test_a_pod_runs_as_the_images_user(name):
    pod = PODS[name]["spec"]["securityContext"]
    assert f"{pod['runAsUser']}:{pod['fsGroup']}" == dockerfile.last("cpu", "USER")


@pytest.mark.parametrize("name", [LIVE, JOBS])
def test_a_server_is_reached_by_its_service_and_has_time_to_drain(name):
    settings, service = server_settings(name), spec("Service", name)
    assert pods_selected(service["selector"]) == [name]
    assert pods_selected(spec("Deployment", name)["selector"]["matchLabels"]) == [name]
    port = {"name": service["ports"][0]["targetPort"], "containerPort": settings.port}
    assert container(name)["ports"] == [port]
    assert seconds_to_stop(settings) < PODS[name]["spec"]["terminationGracePeriodSeconds"]


def test_the_jobs_are_on_a_volume_and_only_the_live_servers_scale():
    assert ("PersistentVolumeClaim", claim_behind(JOBS, server_settings(JOBS).state_dir)) in OBJECTS
    assert spec("HorizontalPodAutoscaler")["scaleTargetRef"]["name"] == LIVE
    assert pods_selected(spec("PodDisruptionBudget")["selector"]["matchLabels"]) == [LIVE]


def test_a_rollout_needs_no_spare_gpu_and_keeps_to_the_disruption_budget():
    down = spec("Deployment")["strategy"]["rollingUpdate"]["maxUnavailable"]
    assert 1 <= down <= spec("PodDisruptionBudget")["maxUnavailable"]
    assert down < spec("HorizontalPodAutoscaler")["minReplicas"]
    assert spec("Deployment", JOBS)["strategy"]["type"] == "Recreate"


def test_the_fit_job_writes_a_version_into_the_servers_repository():
    job = container("fit")
    (repository,) = (each["value"] for each in job["env"] if each["name"] == "REPOSITORY")
    assert str(parsed(job["args"])["out"]) == "$(REPOSITORY)/photos/$(POD_NAME)"
    (credentials,) = job["envFrom"]
    assert credentials["secretRef"]["optional"]
    for name in (LIVE, JOBS):
        assert url_of(server_settings(name).bundle) == repository
        assert credentials in container(name)["envFrom"]


def routed(path):
    """The Service that the Ingress sends a path to."""
    rules = spec("Ingress")["rules"][0]["http"]["paths"]
    fitting = [rule for rule in rules if f"{path}/".startswith(f"{rule['path']}/")]
    longest = max(fitting, key=lambda rule: len(rule["path"]), default=None)
    return longest and longest["backend"]["service"]["name"]


def test_servers_with_these_settings_answer_probes_scrapes_jobs_and_each_others_feedback(
    tiny_bundle, tmp_path
):
    def start(name):
        options = ("--state-dir", tmp_path / name, "--shutdown-grace", 0)
        return running_server(tiny_bundle, *options, env=variables(name))

    monitor, key = spec("ServiceMonitor"), {"X-API-Key": SECRET}
    (endpoint,) = monitor["endpoints"]
    with start(LIVE) as live, start(JOBS) as jobs:
        servers = {LIVE: live, JOBS: jobs}
        for name, server in servers.items():
            for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                assert server.client.get(container(name)[probe]["httpGet"]["path"]).is_success
            labels = OBJECTS["Service", name]["metadata"]["labels"]
            assert monitor["selector"]["matchLabels"].items() <= labels.items()
            assert labels[monitor["jobLabel"]] == "laplace-serve"
            assert endpoint["port"] == spec("Service", name)["ports"][0]["name"]
            assert server.client.get(endpoint["path"]).is_success
            assert server.client.get("/v1/models").status_code == 401
        assert routed(endpoint["path"]) is None

        assert servers[routed("/v1/jobs")].client.get("/v1/jobs", headers=key).is_success
        assert live.client.get("/v1/jobs", headers=key).status_code == 503
        image = png(toy_images(1)[0][0])
        result = jobs.client.post("/v1/predict", content=image, headers=key).json()
        assert routed("/v1/feedback") == routed("/v1/predict") == LIVE
        feedback = {"id": result["id"], "label": result["label"]}
        assert live.client.post("/v1/feedback", json=feedback, headers=key).json()["correct"]
