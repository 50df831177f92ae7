"""The files under deploy/, each through the tool that reads it."""

import json
import re
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import yaml

from fabric_core.config import DEFAULT_PORT, parse_config
from fabric_core.crypto.keyring import fingerprint
from fabric_core.release import VERSION
from fabricd.rails.base import sought_kinds
from harness.ctl import fabricctl
from harness.daemons import Daemon, until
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
def test_daemonset_fits_the_kubernetes_schema_and_finds_rdma_on_every_node():
    import kubernetes_validate

    resources = list(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))
    for resource in resources:
        kubernetes_validate.validate(resource, kubernetes_validate.utils.latest_version(), strict=True)
    config = parse_config(resources[1]["data"]["fabricd.toml"])
    pod = resources[2]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert [port["containerPort"] for port in container["ports"]] == [DEFAULT_PORT, config.metrics.port]
    assert {"tcp", "ud", "rc"} <= set(sought_kinds(config))
    assert "IPC_LOCK" in container["securityContext"]["capabilities"]["add"]
    assert pod["tolerations"] == [{"operator": "Exists"}]
    assert (resources[3]["kind"], resources[3]["metadata"]["name"]) == (
        "PriorityClass",
        pod["priorityClassName"],
    )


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


@pytest.fixture
def playbook(tool, folder, scratch_host, cluster):
    """Runs site.yml on the scratch host, as the node n1."""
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
    command = [tool("ansible-playbook"), "-i", inventory, "--limit=n1", DEPLOY / "ansible/site.yml"]
    home = ["env", f"HOME={folder}", "LC_ALL=C.UTF-8"]
    return lambda **more: scratch_host.run(*home, *command, "-e", json.dumps(variables | more), input="")


@pytest.mark.slow
@pytest.mark.netns
@pytest.mark.timeout(600)
@pytest.mark.xdist_group("late")
def test_ansible_role_installs_a_node(scratch_host, playbook):
    playbook()
    config = parse_config(scratch_host.run("cat", "/etc/fabricd/fabricd.toml"))
    assert {name: address.host for name, (address,) in config.peers.items()} == {
        "n1": "n1",
        "n2": "198.18.0.2",
    }
    assert scratch_host.run("stat", "-c", "%U:%G %a", *config.key_file) == "root:fabricd 640\n"
    assert VERSION in scratch_host.run("/opt/nodefabric/bin/fabricd", "--version")
    assert VERSION in scratch_host.run("/usr/local/bin/fabricctl", "--version")
    assert "Type=notify" in scratch_host.run("cat", "/etc/systemd/system/fabricd.service")


SYSTEMCTL = """#!/bin/sh
case "$1" in
    show) printf 'LoadState=loaded\\nActiveState=active\\n' ;;
    is-enabled) echo enabled ;;
    reload) exec /opt/nodefabric/bin/fabricctl restart --socket /run/fabricd/fabricd.sock ;;
esac
"""
TEMPLATE = """node = "n1"
socket = "/run/fabricd/fabricd.sock"
key_file = {{ fabricd_key_files | to_json }}
rail = [{name = "r0", address = "127.0.0.1"}]
"""


@pytest.mark.long
@pytest.mark.netns
@pytest.mark.timeout(1200)
def test_playbook_changes_the_key_stops_at_a_refusal_and_takes_up_again(
    folder, scratch_host, cluster, playbook
):
    old, new, template = cluster.key_file, folder / "new", folder / "template"
    fabricctl("keygen", new)
    template.write_text(TEMPLATE)
    scratch_host.run("mount", "-t", "tmpfs", "tmpfs", "/run")
    scratch_host.run("mkdir", "/run/fabricd")
    scratch_host.run("sh", "-c", "install -m 755 /dev/stdin /usr/local/bin/systemctl", input=SYSTEMCTL)
    playbook(fabricd_config=str(template))
    change = {"fabricd_config": str(template), "fabricd_key": str(new), "fabricd_manage_service": True}

    rest = 'rail = [{name = "r0", address = "127.0.0.2"}]\npeers = {n1 = "127.0.0.1"}\n'
    peer = Daemon(folder, "b", f'key_file = "{old}"\n{rest}', prefix=scratch_host.prefix)
    cluster.daemons.append(peer)
    command = [*scratch_host.prefix, "/opt/nodefabric/bin/fabricd", "--config", "/etc/fabricd/fabricd.toml"]
    with subprocess.Popen(command) as node:
        try:
            peer.start()
            until(lambda: peer.peer("n1")["state"] == "up")
            names = [fingerprint(path.read_bytes().strip()) for path in (new, old)]
            with pytest.raises(AssertionError, match=r"(?s)Remove the old key.*cut off from node"):
                playbook(**change)  # the peer is not in the inventory, so it lacks the new key
            assert peer.peer("n1")["keys"] == names

            peer.configure(f'key_file = ["{old}", "{new}"]\n{rest}')
            assert fabricctl("restart", "--socket", peer.socket).returncode == 0
            playbook(**change)
            assert peer.peer("n1")["keys"] == names[:1] and "is lost" not in peer.log()
            assert scratch_host.run("ls", "/etc/fabricd").split() == ["fabricd.toml", "key"]
        finally:
            node.terminate()


REFUSING = SYSTEMCTL.replace(
    "exec /opt/nodefabric/bin/fabricctl restart --socket /run/fabricd/fabricd.sock",
    "echo >>/opt/reloads; test ! -e /opt/refuse",
)


@pytest.mark.long
@pytest.mark.netns
@pytest.mark.timeout(1200)
def test_a_refused_reload_fails_every_run_until_it_is_taken(scratch_host, playbook):
    def run():
        """Returns how many reloads there have been."""
        playbook(fabricd_manage_service=True)
        return len(scratch_host.run("cat", "/opt/reloads"))

    scratch_host.run("sh", "-c", "install -m 755 /dev/stdin /usr/local/bin/systemctl", input=REFUSING)
    scratch_host.run("touch", "/opt/refuse")
    for _ in range(2):
        with pytest.raises(AssertionError, match=r"(?s)Restart fabricd in place.*Unable to reload"):
            run()
    scratch_host.run("rm", "/opt/refuse")
    assert (run(), run()) == (3, 3)


@pytest.mark.long
@pytest.mark.netns
@pytest.mark.timeout(600)
def test_the_role_builds_pyverbs_from_the_source_that_it_is_given(playbook, folder):
    with pytest.raises(AssertionError, match=rf"(?s)Build pyverbs.*{folder} is not rdma-core's source"):
        playbook(fabricd_rdma_core=str(folder))
