"""Nodes in network namespaces, joined by rails that can be cut, shaped and made lossy. Needs root.

    def test_something(testbed):
        a, b = testbed.start("a", "b", rails=2, mbit=200)
        testbed.rails[0].black_hole()

A namespace has no name and lives only as long as the process that made it, so none is ever left behind.
"""

import json
import secrets
import subprocess

from fabricctl.status_view import problems
from harness.daemons import Daemon, toml, until

SPACES = "--net", "--mount", "--uts"


class Host:
    """One network namespace."""

    def __init__(self, name):
        self.name = name
        self._holder = subprocess.Popen(
            ["unshare", *SPACES, "sh", "-c", "ip link set lo up && echo ready && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"ready\n", "cannot make a network namespace"
        self.pid = self._holder.pid
        self.prefix = ("nsenter", f"--target={self.pid}", *SPACES, "--wd=.")

    def run(self, *command, input=None):
        done = subprocess.run([*self.prefix, *map(str, command)], input=input, text=True, capture_output=True)
        assert done.returncode == 0, f"{command} on {self.name}: {done.stdout}{done.stderr}"
        return done.stdout

    def ip(self, *lines):
        self.run("ip", "-batch", "-", input="\n".join(lines) + "\n")

    def sysctl(self, key, value):
        self.run("tee", "/proc/sys/" + key.replace(".", "/"), input=str(value))

    def mount(self, file, over):
        """Have this host alone see `file` in place of `over`, such as /etc/hosts."""
        self.run("mount", "--bind", file, over)

    def close(self):
        self._holder.communicate()


class Rail:
    """One network, on which each host has an interface called `name`.

    A fault strikes the hosts that it names, or else all of them, and lasts until `heal`.
    """

    def __init__(self, name, hosts, addresses):
        self.name = name
        self.hosts = hosts
        self.addresses = addresses  # by the name of the host
        self._downed = set()
        self._filtered = set()

    def down(self, *names):
        for name in names or self.hosts:
            self.hosts[name].ip(f"link set {self.name} down")
            self._downed.add(name)

    def black_hole(self, *names):
        """Silently drop what arrives. With one name, that is one direction."""
        self.filter("drop", *names)

    def reset(self, *names):
        self.filter("meta l4proto tcp reject with tcp reset", *names)

    def lose(self, percent, *names):
        self.single_packets()
        self.filter(f"numgen random mod 10000 < {round(percent * 100)} drop", *names)

    def filter(self, rule, *names):
        """Apply an nftables rule to what arrives, in place of any earlier one."""
        chain = f'chain faults {{ type filter hook input priority 0; iifname "{self.name}" {rule}; }}'
        for name in names or self.hosts:
            table = f"table inet {self.name}"
            self.hosts[name].run(
                "nft", "-f", "-", input=f"{table}\ndelete {table}\n{table} {{\n{chain}\n}}\n"
            )
            self._filtered.add(name)

    def heal(self):
        while self._filtered:
            self.hosts[self._filtered.pop()].run("nft", "delete", "table", "inet", self.name)
        while self._downed:
            self.hosts[self._downed.pop()].ip(f"link set {self.name} up")

    def shape(self, mbit):
        """Limit both directions, or change the limit."""
        burst = max(int(mbit * 125), 16384)  # a millisecond's worth
        for host in self.hosts.values():
            limit = f"rate {mbit}mbit burst {burst} latency 20ms"
            host.run("tc", "qdisc", "replace", "dev", self.name, "root", "tbf", *limit.split())

    def single_packets(self):
        """Else a veth passes an offloaded batch whole: past the MTU, and as one packet to a loss rule."""
        for host in self.hosts.values():
            host.ip(f"link set {self.name} gso_max_segs 1")

    def set_mtu(self, mtu, *names):
        for name in names or self.hosts:
            self.hosts[name].ip(f"link set {self.name} mtu {mtu}")

    def sent_bytes(self, name):
        """What the kernel has counted, whatever the daemon says."""
        (link,) = json.loads(self.hosts[name].run("ip", "-json", "-stats", "link", "show", self.name))
        return link["stats64"]["tx"]["bytes"]


class Testbed:
    """Hosts, the rails between them and their daemons, all ended by `close`."""

    __test__ = False

    def __init__(self, folder):
        self.folder = folder
        self.hosts = {}
        self.rails = []
        self.daemons = []
        self.key_file = folder / "cluster.key"
        self.key_file.touch(mode=0o600)
        self.key_file.write_text(secrets.token_hex(32))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def host(self, name):
        if name not in self.hosts:
            self.hosts[name] = Host(name)
        return self.hosts[name]

    def add_rail(self, *names, mbit=None, ipv6=False, addresses=None, switched=False):
        """A cable for two hosts, or a switch for any number. Host k of rail n is 198.18.n.k or fd00:n::k."""
        number = len(self.rails)
        nic = f"r{number}"
        pattern = "fd00:{}::{}/64" if ipv6 else "198.18.{}.{}/24"
        addresses = addresses or [pattern.format(number, k) for k in range(1, len(names) + 1)]
        hosts = {name: self.host(name) for name in names}
        if len(names) == 2 and not switched:
            hosts[names[0]].ip(f"link add {nic} type veth peer name {nic} netns {hosts[names[1]].pid}")
        else:
            lines = [f"link add {nic} type bridge mcast_snooping 0", f"link set {nic} up"]
            for k, host in enumerate(hosts.values()):
                lines.append(f"link add {nic}p{k} type veth peer name {nic} netns {host.pid}")
                lines.append(f"link set {nic}p{k} master {nic} up")
            self.host("switch").ip(*lines)
        for host, address in zip(hosts.values(), addresses, strict=True):
            if ":" in address:
                host.sysctl(f"net.ipv6.conf.{nic}.keep_addr_on_down", 1)
            host.ip(f"address add {address} dev {nic}{' nodad' * (':' in address)}", f"link set {nic} up")
        bare = [address.partition("/")[0] for address in addresses]
        self.rails.append(Rail(nic, hosts, dict(zip(names, bare, strict=True))))
        if mbit:
            self.rails[-1].shape(mbit)
        return self.rails[-1]

    def name_hosts(self, name, text):
        """Give a host its own /etc/hosts, and no other source of names."""
        for stem, content in (("hosts", text), ("nsswitch.conf", "hosts: files\n")):
            (file := self.folder / f"{name}.{stem}").write_text(content)
            self.host(name).mount(file, f"/etc/{stem}")

    def daemon(self, name, rails=(), peers=None, hostname=None, **keys):
        """A daemon on the host `name`, not yet started. `rails` are the `[[rail]]` tables, as dicts.

        With a `hostname`, its config has no `node`.
        """
        keys = {"key_file": str(self.key_file), **keys}
        tables = [("", keys), *(("[[rail]]\n", rail) for rail in rails), ("[peers]\n", peers or {})]
        text = "".join(
            title + toml({key: value for key, value in table.items() if value is not None})
            for title, table in tables
        )
        if hostname:
            self.host(name).sysctl("kernel.hostname", hostname)
        self.daemons.append(Daemon(self.folder, name, text, self.host(name).prefix, named=not hostname))
        return self.daemons[-1]

    def start(self, *names, rails=1, kind="tcp", links=1, priority=None, mbit=None, ipv6=False, **keys):
        """Daemons that list each other, once every link is up.

        `kind`, `links`, `priority` and `mbit` are one value, or a list with one for each rail. Rails that
        were added before are used as they are.
        """

        def of(value, number):
            return value[number] if isinstance(value, list | tuple) else value

        for number in range(len(self.rails), rails):
            self.add_rail(*names, mbit=of(mbit, number), ipv6=ipv6)
        peers = {name: [self.rails[0].addresses[name]] for name in names}
        choices = {"kind": kind, "links": links, "priority": priority}
        tables = [
            {"name": rail.name, "interface": rail.name}
            | {key: of(value, n) for key, value in choices.items()}
            for n, rail in enumerate(self.rails)
        ]
        daemons = [self.daemon(name, tables, peers, **keys) for name in names]
        for daemon in daemons:
            daemon.start(wait=False)
        expected = (len(names) - 1) * sum(table["links"] for table in tables)
        for daemon in daemons:
            daemon.wait_ready()
            until(lambda daemon=daemon: len(links_of(daemon, state="up")) == expected)
        return daemons

    def close(self):
        for daemon in self.daemons:  # all at once, or the last of a crowd would be busy dialling the first
            if daemon.process is not None:
                daemon.process.kill()
        for daemon in self.daemons:
            daemon.kill()
        for host in self.hosts.values():
            host.close()
        for daemon in self.daemons:
            daemon.stop()  # it is dead by now, and this checks its log


def start_all(*daemons):
    for daemon in daemons:
        daemon.start(wait=False)
    return [daemon.wait_ready() for daemon in daemons]


def problems_of(daemon):
    """What makes `fabricctl status` exit with 1, as one text."""
    return "; ".join(problems(daemon.status()))


def links_of(daemon, **fields):
    """The links in a daemon's status that have these fields, such as `rail="r0", state="up"`."""
    links = [link for peer in daemon.status()["peers"] for link in peer["links"]]
    return [link for link in links if fields.items() <= link.items()]
