"""What can be said of the deployment's files without running them."""

import json
import re
import runpy
import shlex
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Literal

import pytest
import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard
from image import ROOT
from kubernetes.client.models.v1_pod_template_spec import V1PodTemplateSpec
from processes import require_program
from pydantic import BaseModel, ConfigDict, field_validator
from stack import compose_config

from volery.cli import settings
from volery.config.layers import validate, with_presets

DEPLOY = ROOT / "deploy"
DASHBOARD = DEPLOY / "grafana" / "dashboards" / "volery.json"


def load(path):
    return yaml.safe_load((DEPLOY / path).read_text())


def assert_kept(given, understood, path=""):
    """A key that a schema's own classes drop is one that they do not know."""
    if isinstance(given, dict):
        for key, value in given.items():
            assert key in understood, f"{path}.{key} is not in the schema"
            assert_kept(value, understood[key], f"{path}.{key}")
    elif isinstance(given, list):
        for index, (value, kept) in enumerate(zip(given, understood, strict=True)):
            assert_kept(value, kept, f"{path}[{index}]")
    else:
        assert given == understood, path


def train_config(flags):
    _, given = settings.split(flags, ["--resume-if-present"])
    return validate(with_presets({"algorithm": "sac", "env": "Pendulum-v1"} | given))


def test_compose_publishes_to_loopback_only_and_pins_its_images():
    services = compose_config()["services"]
    ports = {name: port for name, service in services.items() for port in service.get("ports", ())}
    assert {name: port["host_ip"] for name, port in ports.items()} == dict.fromkeys(
        ["head", "prometheus", "grafana"], "127.0.0.1"
    )
    assert all(re.search(r":v?\d+\.\d+\.\d", service["image"]) for service in services.values() if "image" in service)
    assert "job" not in json.dumps([services[name]["depends_on"] for name in ("grafana", "prometheus", "metrics")])


def test_with_a_user_given_only_the_one_off_services_start_as_root():
    users = {name: service.get("user") for name, service in compose_config(VOLERY_UID="1234")["services"].items()}
    assert {name for name, user in users.items() if user == "0:0"} == {"setup", "choose-job"}
    assert {users[name] for name in ("head", "worker", "job", "volery", "metrics")} == {"1234:1234"}


def test_selinux_a_private_checkout_and_a_proxy_stop_no_service():
    for name, service in compose_config("deploy/gpu.yml")["services"].items():
        if any(volume["type"] == "bind" for volume in service["volumes"]):
            assert ("build" in service, service["security_opt"]) == (True, ["label=disable"]), name
        if "wget" in service.get("healthcheck", {}).get("test", ()):
            assert service["environment"]["http_proxy"] == service["environment"]["HTTP_PROXY"] == "", name


def test_the_gpu_file_gives_workers_a_gpu_and_the_roles_shares_of_it():
    services = compose_config("deploy/gpu.yml")["services"]
    (device,) = services["worker"]["deploy"]["resources"]["reservations"]["devices"]
    assert (device["driver"], device["capabilities"], services["worker"]["deploy"]["replicas"]) == (
        "nvidia",
        ["gpu"],
        2,
    )
    config = train_config(shlex.split(services["job"]["environment"]["VOLERY_JOB_FLAGS"]))
    assert config.learner.device == "cuda"
    assert 0 < config.learner.gpus + 16 * config.actors.gpus + config.eval.gpus <= 1


def test_the_port_of_clients_can_be_published():
    (port,) = compose_config("deploy/clients.yml")["services"]["job"]["ports"]
    assert (port["host_ip"], port["published"], port["target"]) == ("127.0.0.1", "7400", 7400)
    service, head = load("rayjob-clients.yaml")["spec"], load("rayjob.yaml")["spec"]["rayClusterSpec"]["headGroupSpec"]
    assert (service["selector"], service["ports"][0]["targetPort"]) == (head["template"]["metadata"]["labels"], 7400)


def test_prometheus_can_be_pointed_elsewhere():
    content = compose_config(VOLERY_METRICS="cluster.example:9464")["configs"]["targets"]["content"]
    assert yaml.safe_load(content) == [{"targets": ["cluster.example:9464"]}]


@pytest.mark.parametrize("arguments", ["check config prometheus.yml", "test rules alerts.test.yml"])
def test_promtool(arguments):
    require_program("promtool")
    done = subprocess.run(["promtool", *arguments.split()], cwd=DEPLOY / "prometheus", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_alert_is_seen_to_fire():
    cases = [case for test in load("prometheus/alerts.test.yml")["tests"] for case in test["alert_rule_test"]]
    (group,) = load("prometheus/alerts.yml")["groups"]
    assert {rule["alert"] for rule in group["rules"]} == {case["alertname"] for case in cases if "exp_alerts" in case}


def test_the_dashboard_is_current_and_fits_grafana_s_own_classes():
    assert DASHBOARD.read_text() == runpy.run_path(DEPLOY / "grafana" / "dashboard.py")["text"](), "run dashboard.py"
    register_default_plugins()
    given = json.loads(DASHBOARD.read_text())
    assert_kept(given, json.loads(JSONEncoder().encode(Dashboard.from_json(given))))

    cells, (source,) = [], load("grafana/provisioning/datasources/prometheus.yml")["datasources"]
    for panel in given["panels"]:
        x, y, width, height = map(panel["gridPos"].get, "xywh")
        cells += [(x + right, y + down) for right in range(width) for down in range(height)]
        if panel["type"] != "row":
            assert panel["description"]
            assert panel["fieldConfig"]["defaults"]["unit"]
            assert all(
                each["datasource"]["uid"] == source["uid"] and "$run" in each["expr"] for each in panel["targets"]
            )
    assert sorted(cells) == [(x, y) for x in range(24) for y in range(len(cells) // 24)], "no gap and no overlap"


def test_grafana_opens_on_the_dashboard_and_finds_prometheus():
    services = compose_config()["services"]
    (mount,), environment = services["grafana"]["volumes"], services["grafana"]["environment"]
    copied = {volume["target"]: volume["source"] for volume in services["setup"]["volumes"]}
    assert copied[mount["target"]] == mount["source"]

    def original(path):
        return Path(path.replace(f"{mount['target']}/grafana", copied["/monitoring-source/grafana"]))

    assert original(environment["GF_PATHS_PROVISIONING"]) == DEPLOY / "grafana" / "provisioning"
    (provider,) = load("grafana/provisioning/dashboards/volery.yml")["providers"]
    assert original(provider["options"]["path"]) == DASHBOARD.parent
    assert original(environment["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]) == DASHBOARD
    (source,) = load("grafana/provisioning/datasources/prometheus.yml")["datasources"]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"


class Strict(BaseModel):
    """The fields of KubeRay's ray.io/v1 API that the manifest uses, with their documented types."""

    model_config = ConfigDict(extra="forbid", strict=True)


class HeadGroup(Strict):
    rayStartParams: dict[str, str]
    template: dict

    @field_validator("template")
    @classmethod
    def _is_a_pod_template(cls, template):
        assert_kept(template, V1PodTemplateSpec.model_validate(template).model_dump(by_alias=True))
        return template


class WorkerGroup(HeadGroup):
    groupName: str
    replicas: int
    minReplicas: int
    maxReplicas: int


class Cluster(Strict):
    rayVersion: str
    authOptions: dict[Literal["mode"], Literal["token", "disabled"]]
    enableInTreeAutoscaling: bool
    autoscalerOptions: dict[Literal["version"], Literal["v1", "v2"]]
    headGroupSpec: HeadGroup
    workerGroupSpecs: list[WorkerGroup]


class RayJobSpec(Strict):
    entrypoint: str
    backoffLimit: int
    shutdownAfterJobFinishes: bool
    ttlSecondsAfterFinished: int
    rayClusterSpec: Cluster


def test_the_ray_job_fits_kuberay_s_schema_and_retries_into_a_resume():
    manifest = load("rayjob.yaml")
    assert (manifest["apiVersion"], manifest["kind"]) == ("ray.io/v1", "RayJob")
    spec = RayJobSpec.model_validate(manifest["spec"])
    cluster, command = spec.rayClusterSpec, shlex.split(spec.entrypoint)
    assert (cluster.rayVersion, cluster.authOptions["mode"]) == (metadata.version("ray"), "token")
    assert (spec.backoffLimit > 0, "--resume-if-present" in command) == (True, True)
    config = train_config(command[3:])
    assert (config.autoscaling, cluster.autoscalerOptions["version"]) == (cluster.enableInTreeAutoscaling, "v2")
    assert config.learner.device == "cuda", "so that it fails without a GPU that works"
    pods = [group.template["spec"] for group in (cluster.headGroupSpec, *cluster.workerGroupSpecs)]
    assert all(
        each["volumeMounts"] == [{"name": "runs", "mountPath": "/runs"}] for pod in pods for each in pod["containers"]
    )
    assert ["nvidia.com/gpu" in pod["containers"][0]["resources"]["limits"] for pod in pods] == [False, True, False]
