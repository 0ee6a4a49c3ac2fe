"""The manifests, as a real API server with no Prometheus Operator takes them."""

import shutil

import pytest
import yaml

from support.dockerfile import ROOT
from support.kubernetes import api_server

FOLDER = ROOT / "docker" / "kubernetes"
DRY_RUN = ("--dry-run=server", "--validate=strict", "--warnings-as-errors", "--output=yaml")


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("cluster")) as kubectl:
        # A cluster's controllers would make the account.
        kubectl("create", "serviceaccount", "default")
        kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
        yield kubectl


def with_part(part, folder):
    """A copy of the files in which the part's line is no longer a comment."""
    file = shutil.copytree(FOLDER, folder / "kubernetes") / "kustomization.yaml"
    file.write_text(file.read_text().replace(f"# - {part}", f"- {part}"))
    return file.parent


def admitted(kubectl, folder, job):
    """The specs of the pods. The standard is enforced on these, not on what makes them."""
    objects = yaml.safe_load(kubectl("apply", *DRY_RUN, "-k", folder).stdout)["items"]
    objects.append(yaml.safe_load(kubectl("create", *DRY_RUN, "-f-", text=job).stdout))
    owners = (each for each in objects if each["kind"] in ("Deployment", "Job"))
    specs = [each["spec"]["template"]["spec"] for each in owners]
    assert len(specs) == 3
    create_pods(kubectl, specs)
    return specs


def create_pods(kubectl, specs, **options):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "pod-"}}
    text = yaml.safe_dump_all(pod | {"spec": spec} for spec in specs)
    return kubectl("create", *DRY_RUN, "-f-", text=text, **options)


def test_the_files_apply_as_they_are_and_their_pods_are_restricted(kubectl):
    specs = admitted(kubectl, FOLDER, (FOLDER / "fit-job.yaml").read_text())
    del specs[0]["containers"][0]["securityContext"]["capabilities"]
    assert "violates PodSecurity" in create_pods(kubectl, specs[:1], succeeds=False).stderr


def test_the_shared_volume_becomes_the_repository_of_every_pod(kubectl, tmp_path):
    patch = FOLDER / "shared-volume" / "fit-job-patch.yaml"
    job = kubectl(
        "patch", "--local", "-f", FOLDER / "fit-job.yaml", "--patch-file", patch, "-oyaml"
    )
    for spec in admitted(kubectl, with_part("shared-volume", tmp_path), job.stdout):
        (container,) = spec["containers"]
        variables = {each["name"]: each.get("value") for each in container["env"]}
        repository = variables[
            "REPOSITORY" if container["name"] == "fit" else "LAPLACE_SERVE_BUNDLE"
        ]
        (mount,) = (each for each in container["volumeMounts"] if each["mountPath"] == repository)
        (volume,) = (each for each in spec["volumes"] if each["name"] == mount["name"])
        assert volume["persistentVolumeClaim"]["claimName"] == "laplace-serve-models"
        assert mount.get("readOnly", False) == (container["name"] == "server")


def test_the_service_monitor_is_added_when_asked_for(kubectl, tmp_path):
    built = kubectl("kustomize", with_part("service-monitor", tmp_path)).stdout
    assert "ServiceMonitor" in [each["kind"] for each in yaml.safe_load_all(built)]
