"""Records the UDP datagrams that reach a host of the testbed, and later has them all arrive again."""

import contextlib
import select
import socket
import subprocess
import sys

ETH_P_IP = 0x0800
UDP_CHECKSUM = slice(26, 28)


@contextlib.contextmanager
def recording(host, interface):
    """Yields a function that replays, twice over, all that came before its call, and returns how many."""
    command = [*host.prefix, sys.executable, __file__, interface]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        yield lambda: int(process.communicate()[0])


def _record_and_replay(interface):
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
    tap.bind((interface, ETH_P_IP))
    print("ready", flush=True)
    packets = []
    while tap in select.select([tap, sys.stdin], [], [])[0]:
        packet = bytearray(tap.recv(1 << 16))
        if packet[9] == socket.IPPROTO_UDP:
            packet[UDP_CHECKSUM] = bytes(2)  # a veth leaves it unfinished
            packets.append(packet)
    raw = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
    for packet in packets * 2:
        raw.sendto(packet, (socket.inet_ntoa(packet[16:20]), 0))
    print(len(packets))


if __name__ == "__main__":
    _record_and_replay(sys.argv[1])
