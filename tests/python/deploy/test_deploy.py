"""The Dockerfile, deploy/ and the workflow: attnd takes their settings, and their checkers pass."""

import json
import os
import re
import shlex
import shutil
from collections import ChainMap
from pathlib import Path

import pytest
import yaml

from certificates import issue
from daemons import ATTND, ROOT, succeed

DOCKERFILE = (ROOT / "Dockerfile").read_text()
COMPOSE = ROOT / "deploy/compose"
UNIT = ROOT / "deploy/systemd/attnd.service"
MANIFESTS = sorted((ROOT / "deploy/kubernetes").glob("*.yaml"))
OLDEST_KUBERNETES = "1.34"
GPU_WORKER = ["python", "/opt/examples/generate.py", "--device=cuda"]  # test_hf_examples.py runs it


def run(*command, **options):
    result = succeed(*command, **options)
    return result.stdout + result.stderr


def image_variables(target):
    stages = re.findall(rf"(?ms) AS (?:runtime|{target})$(.*?)^FROM", DOCKERFILE)
    assert len(stages) == 2
    return dict(re.findall(r"(ATTND_\w+)=(\S+)", "".join(stages)))


def containers(name):
    for manifest in MANIFESTS:
        for resource in yaml.safe_load_all(manifest.read_text()):
            pod = resource["spec"].get("template", {}).get("spec", {})
            for container in pod.get("initContainers", []) + pod.get("containers", []):
                if container["name"] == name:
                    yield pytest.param(pod, container, id=f"{resource['metadata']['name']}-{name}")


def has_gpu(container):
    resources = container["resources"]
    variables = [variable["name"] for variable in container.get("env", [])]
    return (
        "nvidia.com/gpu" in resources["limits"]
        or "claims" in resources
        or "NVIDIA_VISIBLE_DEVICES" in variables
    )


def services(*files):
    """A later file replaces a service's keys, which is compose's rule for those that we read."""
    layers = [yaml.safe_load((COMPOSE / file).read_text())["services"] for file in files]
    return {name: ChainMap(*(each[name] for each in reversed(layers))) for name in layers[0]}


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    """A folder for each of the Secrets that the manifests have an operator create."""
    folder = tmp_path_factory.mktemp("secrets")
    for name in ("attnd-tenants", "attnd-rank-token", "attnd-tls"):
        (folder / name).mkdir()
    (folder / "attnd-tenants/tenants").write_text(f"team {'a' * 32}\n")
    (folder / "attnd-rank-token/token").write_text("b" * 32)
    issue(folder / "attnd-tls", "tls", names="DNS:attnd,DNS:attnd-leader")
    (folder / "attnd-tls/tls.pem").rename(folder / "attnd-tls/tls.crt")
    for file in folder.glob("*/*"):
        file.chmod(0o440)
    return folder


@pytest.fixture
def check_config(tmp_path):
    """Checks settings in a root that has only `mounts`: each path, and the folder to show there."""

    def rebase(text):
        return re.sub(r"(?<![\w/])/(?=etc/|run/|var/)", f"{tmp_path}/", text)

    def check(arguments, variables, mounts):
        for path, source in mounts.items():
            folder = Path(rebase(path))
            folder.mkdir(parents=True)
            for file in source.iterdir() if source else []:
                (folder / file.name).write_text(rebase(file.read_text()))
                shutil.copymode(file, folder / file.name)
        variables = {name: rebase(value) for name, value in variables.items()}
        return run(ATTND, *map(rebase, arguments), "--check-config", env=variables)

    return check


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_attnd_takes_an_image_s_settings(target, check_config):
    command = json.loads(re.search(r"(?m)^CMD (.*)", DOCKERFILE)[1])
    printed = check_config(command, image_variables(target), {"/run/attnd": None})
    assert "tcp:0.0.0.0:9477" in printed


@pytest.mark.parametrize("file", ["compose.yaml", "vllm.yaml"])
def test_attnd_takes_compose_s_settings(file, check_config):
    service = services(file)["attnd"]
    mounts = dict.fromkeys(volume.split(":")[1] for volume in service["volumes"])
    printed = check_config(service["command"], image_variables("cpu"), mounts)
    assert ("/snapshots" if file == "compose.yaml" else "/spill") in printed


def test_attnd_takes_the_unit_s_settings(check_config):
    _, *arguments = shlex.split(re.search(r"(?m)^ExecStart=(.*)", UNIT.read_text())[1])
    mounts = {"/etc/attnd": UNIT.parent, "/run/attnd": None, "/var/lib/attnd": None}
    own_group = {"ATTND_SOCKET_GROUP": str(os.getgid())}  # there is none named attnd here
    assert "/snapshots" in check_config(arguments, own_group, mounts)


@pytest.mark.parametrize(("pod", "container"), list(containers("attnd")))
def test_attnd_takes_a_pod_s_settings(pod, container, secrets, check_config):
    sources = {
        volume["name"]: secrets / volume["secret"]["secretName"]
        for volume in pod["volumes"]
        if "secret" in volume
    }
    mounts = {
        mount["mountPath"]: sources.get(mount["name"])
        for mount in container["volumeMounts"]
        if mount["mountPath"] != "/dev/shm"
    }
    own = {variable["name"]: variable["value"] for variable in container.get("env", [])}
    target = container["image"].rpartition(":")[2]
    printed = check_config(container["args"], image_variables(target) | own, mounts)
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert [port for port in ports.values() if f"0.0.0.0:{port}" not in printed] == []
    is_optional = any(each["name"] == "vllm" for each in pod["containers"])
    for probe in ("livenessProbe", *([] if is_optional else ["readinessProbe"])):
        assert container[probe]["httpGet"]["port"] in ports


@pytest.mark.parametrize("name", ["node", "shards", "sidecar"])
def test_a_pod_has_the_time_and_the_room_to_save_all_that_it_may_hold(name):
    """By the figures of docs/operations.md: GPUs of 80 GiB, and a disk that writes 200 MiB/s."""
    manifest = (ROOT / f"deploy/kubernetes/{name}.yaml").read_text()

    def first(pattern):
        return re.search(pattern, manifest)[1]

    if name == "shards":
        gpus = int(first(r"--ranks=(\d+)"))
    else:
        gpus = len(first(r"--device=cuda:(\S+)").split(",")) if name == "node" else 1
    spills = int(first(r"limits: \{memory: (\d+)Gi")) / 4
    held = gpus * 80 * int(first(r"--kv-memory=(\d+)%")) / 100 + spills
    graces = re.findall(r"terminationGracePeriodSeconds: (\d+)", manifest)
    assert len(graces) == manifest.count("- name: attnd\n")
    assert min(map(int, graces)) > 20 + held * 1024 / 200
    if name != "node":  # whose volume is the host's
        assert int(first(r"storage: (\d+)Gi")) > held


@pytest.mark.parametrize(
    ("pod", "container"), [*containers("attnd"), *containers("worker"), *containers("vllm")]
)
def test_a_pod_with_a_gpu_has_the_runtime_class(pod, container):
    assert has_gpu(container) != container["image"].endswith(":cpu")
    assert pod["runtimeClassName"] == "nvidia"


@pytest.mark.parametrize(("pod", "container"), list(containers("worker")))
def test_a_pod_s_worker_has_a_gpu_if_and_only_if_it_uses_it(pod, container):
    assert has_gpu(container) == (container["args"] == GPU_WORKER)


@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "compose.gpu.yaml"]], ids=len)
def test_compose_s_worker_has_the_daemon_s_gpu_if_and_only_if_it_uses_it(files):
    daemon, worker = map(services(*files).get, ("attnd", "worker"))
    assert worker.get("deploy") == daemon.get("deploy")
    assert ("deploy" in worker) == (worker["command"] == GPU_WORKER)


def tool(name):
    search = os.pathsep.join([str(ROOT / "build/tools/bin"), *os.get_exec_path()])
    return shutil.which(name, path=search) or pytest.skip(f"{name} could not be installed")


@pytest.mark.deploy
def test_the_dockerfile_passes_hadolint():
    assert run(tool("hadolint"), "--failure-threshold=style", ROOT / "Dockerfile") == ""


@pytest.mark.deploy
def test_the_workflow_passes_actionlint():
    assert run(tool("actionlint"), ROOT / ".github/workflows/ci.yml") == ""


@pytest.mark.deploy
@pytest.mark.parametrize(
    ("files", "target"), [(["compose.yaml"], "cpu"), (["compose.yaml", "compose.gpu.yaml"], "cuda")]
)
def test_compose_reads_its_files(files, target):
    options = [f"--file={COMPOSE / file}" for file in files]
    merged = yaml.safe_load(run(tool("docker-compose"), *options, "config"))["services"]
    assert merged["attnd"]["build"]["context"] == str(ROOT)
    assert merged["attnd"]["build"]["target"] == target
    assert merged["worker"]["build"]["args"] == {"WORKER_BASE": target}
    assert merged["worker"]["command"] == services(*files)["worker"]["command"]


@pytest.mark.deploy
def test_compose_reads_the_vllm_file():
    merged = yaml.safe_load(
        run(tool("docker-compose"), f"--file={COMPOSE / 'vllm.yaml'}", "config")
    )
    assert merged["services"]["vllm"]["build"]["target"] == "vllm"


@pytest.mark.deploy
def test_systemd_finds_the_unit_sound_and_confined(tmp_path):
    unit = tmp_path / UNIT.name
    unit.write_text(UNIT.read_text().replace("/usr/local/bin/attnd", ATTND))
    # It only warns of a key or a value that it does not know.
    assert run(tool("systemd-analyze"), "verify", unit) == ""
    run(tool("systemd-analyze"), "security", "--offline=yes", "--threshold=25", unit)


@pytest.mark.deploy
@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda path: path.name)
def test_a_manifest_fits_the_schemas_of_kubernetes(manifest):
    import kubernetes_validate

    for resource in yaml.safe_load_all(manifest.read_text()):
        kubernetes_validate.validate(resource, OLDEST_KUBERNETES, strict=True)
        misspelt = resource | {"spec": resource["spec"] | {"replica": 1}}
        with pytest.raises(kubernetes_validate.ValidationError):
            kubernetes_validate.validate(misspelt, OLDEST_KUBERNETES, strict=True)
