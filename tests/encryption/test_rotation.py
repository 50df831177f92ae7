"""The cluster key is changed under a running stream, and a step that would cut a node off is refused."""

import json
import os
import re
import signal
import stat

import pytest

from fabric_core.crypto.keyring import fingerprint
from fabric_core.wire.handshake import Advert
from fabricd.errors import StartupError
from fabricd.restart.peers import LivePeer, check_peers
from harness.ctl import fabricctl
from harness.daemons import KEY, until
from harness.namespaces import links_of
from harness.streams import CheckedStream

pytestmark = pytest.mark.slow

# Keeps a copy of what a daemon hands to its successor.
SPY = """
import os, shutil
if fd := os.environ.get("FABRICD_HANDOVER"):
    shutil.copyfile(f"/proc/self/fd/{fd}", os.path.join(os.path.dirname(__file__), f"state-{os.getpid()}"))
"""


@pytest.fixture
def new_key(folder):
    path = folder / "keys" / "of" / "today"
    assert fabricctl("keygen", path).returncode == 0
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    return path


def restart_with(daemon, *options, **keys):
    text = daemon.config_text
    for key, value in keys.items():
        text = re.sub(rf"^{key} = .*", f"{key} = {json.dumps(value, default=str)}", text, flags=re.M)
    daemon.configure(text)
    return fabricctl("restart", *options, "--socket", daemon.socket)


def test_key_is_changed_in_three_steps_under_a_stream_and_is_written_nowhere(cluster, folder, new_key):
    (folder / "sitecustomize.py").write_text(SPY)
    old, env = cluster.key_file, {"PYTHONPATH": str(folder)}
    a, b = cluster.start("a", "b", kind=["tcp", "udp"], encryption="required", peer_timeout=60, env=env)
    written = b""
    with CheckedStream(a, b, window=4) as stream:
        for keys in ([old, new_key], [new_key, old], [new_key]):
            for daemon in (a, b):
                done = restart_with(daemon, key_file=keys)
                assert done.returncode == 0, done.stderr
                stream.advance(10)
                written += (
                    json.dumps(daemon.status()).encode() + (folder / f"state-{daemon.pid}").read_bytes()
                )
    new = new_key.read_bytes().strip()
    assert a.status()["keys"] == a.peer("b")["keys"] == [fingerprint(new)]
    until(lambda: [link["encrypted"] for link in a.peer("b")["links"]] == [True, True])
    logs = a.log() + b.log()
    assert "is lost" not in logs and "keys differ" not in logs
    written += logs.encode()
    assert not [key for key in (KEY.encode(), new, bytes.fromhex(new.decode())) if key in written]


def test_restart_that_would_cut_a_peer_off_is_refused_unless_forced(cluster, new_key):
    a, b = cluster.start("a", "b", encryption="required", peer_timeout=60)
    good = a.config_text
    with CheckedStream(a, b, window=4) as stream:
        for change, words in (
            ({"key_file": new_key}, "accepts none of the keys"),
            ({"encryption": "off"}, 'has encryption "required" on rail r0'),
            ({"name": "renamed"}, "has no working rail of the same name"),
        ):
            done = restart_with(a, **change)
            assert done.returncode == 1
            assert f'cut off from node "b", which {words}' in " ".join(done.stderr.split())
            a.configure(good)
            stream.advance(10)
    assert a.status()["restarts"] == 0

    # The link that the removed key proved is closed, and that key proves no other.
    assert restart_with(a, "--force", key_file=new_key).returncode == 0
    until(lambda: "keys differ" in b.peer("a").get("reason", ""))
    assert not [link for link in b.peer("a")["links"] if link["state"] == "up"]
    assert a.status()["rails"][0]["auth_failures"]


@pytest.mark.netns
@pytest.mark.parametrize("cut", ["reset", "down"])
def test_rail_whose_cable_is_cut_is_no_way_to_reach_a_peer(testbed, cut):
    a, _ = testbed.start("a", "b", rails=2, peer_timeout=60)
    getattr(testbed.rails[1], cut)("b")
    until(lambda: links_of(a, rail="r1", state="down"))
    both = a.config_text
    a.configure(both.replace('"r0"', '"renamed"'))
    done = fabricctl("restart", "--socket", a.socket)
    assert done.returncode == 1 and 'cut off from node "b"' in " ".join(done.stderr.split())
    a.configure(both.replace('"r1"', '"renamed"'))
    assert fabricctl("restart", "--socket", a.socket).returncode == 0


def test_rail_that_the_peer_never_had_up_is_no_way_to_reach_it():
    theirs = (Advert("r0", "tcp", "127.0.0.1"), Advert("r1", "tcp", encryption="preferred"))
    ours = [Advert(name, "tcp", "127.0.0.1", encryption="required") for name in ("r0", "r1")]
    with pytest.raises(StartupError, match='has encryption "off" on rail r0'):
        check_peers([LivePeer("b", ("key",), theirs)], ["key"], ours)


def test_peer_that_has_not_linked_since_the_last_restart_still_counts(cluster, new_key):
    a, b = cluster.start("a", "b", peer_timeout=60)
    os.kill(b.pid, signal.SIGSTOP)
    try:
        restart_with(a)
        assert a.status()["restarts"] == 1
        done = restart_with(a, key_file=new_key)
    finally:
        os.kill(b.pid, signal.SIGCONT)
    assert done.returncode == 1
    assert "accepts none of the keys" in " ".join(done.stderr.split())
