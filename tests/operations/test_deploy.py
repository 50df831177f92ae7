"""The files under deploy/, each through the tool that reads it."""

import json
import re
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import yaml

from fabric_core.config import parse_config
from harness.namespaces import Host

DEPLOY = Path(__file__).parents[2] / "deploy"


def test_example_config_is_valid_with_every_line_switched_on():
    text = (DEPLOY / "fabricd.toml").read_text()
    defaults = parse_config(text)
    config = parse_config(re.sub(r"(?m)^#(?=\S)", "", text))
    assert (len(config.rails), len(config.peers)) == (4, 2)
    for key in ("peer_timeout", "eager_limit", "arena_size", "spin_us"):
        assert getattr(config, key) == getattr(defaults, key)


@pytest.mark.slow
def test_daemonset_fits_the_kubernetes_schema_and_holds_a_valid_config():
    import kubernetes_validate

    resources = list(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))
    for resource in resources:
        kubernetes_validate.validate(resource, kubernetes_validate.utils.latest_version(), strict=True)
    config = parse_config(resources[1]["data"]["fabricd.toml"])
    (container,) = resources[2]["spec"]["template"]["spec"]["containers"]
    assert [port["containerPort"] for port in container["ports"]] == [
        config.rails[0].port,
        config.metrics.port,
    ]


def borrowing_wheel(folder):
    """A wheel that runs this checkout: the real one takes minutes to build, and needs a package index."""
    info = "nodefabric-0.1.0.dist-info"
    scripts = "fabricd=fabricd.entry:main\nfabricctl=fabricctl.main:main"
    files = {
        "checkout.pth": f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})",
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: nodefabric\nVersion: 0.1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": "[console_scripts]\n" + scripts,
        f"{info}/RECORD": "",
    }
    path = folder / "nodefabric-0.1.0-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
    return path


@pytest.fixture
def scratch_host(folder):
    """A host with no network, whose changes to the system's folders vanish with it."""
    host = Host("node")
    layers = folder / "layers"
    layers.mkdir()
    host.run("mount", "-t", "tmpfs", "tmpfs", layers)
    for number, path in enumerate(("/etc", "/opt", "/usr/local", "/var/log")):
        upper, work = layers / f"upper{number}", layers / f"work{number}"
        host.run("mkdir", upper, work)
        host.run(
            "mount", "-t", "overlay", f"-olowerdir={path},upperdir={upper},workdir={work}", "overlay", path
        )
    yield host
    host.close()


@pytest.mark.slow
@pytest.mark.netns
@pytest.mark.timeout(600)
@pytest.mark.xdist_group("late")
def test_ansible_role_installs_a_node(tool, folder, scratch_host, cluster):
    wheel = borrowing_wheel(folder)
    inventory = folder / "inventory"
    inventory.write_text("[fabric]\nn1 ansible_connection=local\nn2.example ansible_host=198.18.0.2\n")
    variables = {
        "fabricd_wheel": str(wheel),
        "fabricd_key": str(cluster.key_file),
        "fabricd_python": sys.executable,
        "fabricd_manage_service": False,
        "ansible_python_interpreter": sys.executable,
        "ansible_pipelining": True,
    }
    playbook = [tool("ansible-playbook"), "-i", inventory, "--limit=n1", DEPLOY / "ansible/site.yml"]
    home = ["env", f"HOME={folder}", "LC_ALL=C.UTF-8"]
    scratch_host.run(*home, *playbook, "-e", json.dumps(variables), input="")

    config = parse_config(scratch_host.run("cat", "/etc/fabricd/fabricd.toml"))
    assert {name: place.host for name, (place,) in config.peers.items()} == {"n1": "n1", "n2": "198.18.0.2"}
    assert scratch_host.run("stat", "-c", "%U:%G %a", *config.key_file) == "root:fabricd 640\n"
    assert "0.1.0" in scratch_host.run("/opt/nodefabric/bin/fabricd", "--version")
    assert "0.1.0" in scratch_host.run("/usr/local/bin/fabricctl", "--version")
    assert "Type=notify" in scratch_host.run("cat", "/etc/systemd/system/fabricd.service")
