"""Several hosts on one machine: network namespaces joined by a bridge, with no way out.

It needs root and iproute2.
"""

import ctypes
import fcntl
import multiprocessing
import os
import select
import shutil
import struct
import subprocess
import threading
import time
import uuid
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

PORT = 2222
_CLONE_NEWNET = 0x40000000
_TUNSETIFF, _PLAIN_TAP = 0x400454CA, 0x1002
_MTU = 65000  # so that a delay line, which handles each frame, does not also limit bandwidth

# Processes are forked from one that has imported TensorFlow, which saves seconds for each.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["tensorflow"])


def why_unavailable():
    if not shutil.which("ip"):
        return "iproute2 is not installed"
    try:
        with Network() as network:
            network.add_host()
    except subprocess.CalledProcessError as error:
        return f"network namespaces cannot be made here: {error.stderr.strip()}"
    return None


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    def ip(self, command):
        _ip(f"-n {self.namespace} {command}")

    def call(self, function, *arguments):
        """Calls `function` in a new process on this host."""
        with ProcessPoolExecutor(1, _PROCESSES, _enter, (self.namespace,)) as pool:
            return pool.submit(function, *arguments).result()


class Network:
    def __enter__(self):
        self._name = f"graphopt-{uuid.uuid4().hex[:8]}"
        self._hosts = 0
        with ExitStack() as self._cleanup:
            self._switch = self._namespace("switch", "")
            self._switch.ip("link add lan up type bridge")
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def add_host(self, delay_ms=0):
        """`delay_ms` is added to each round trip."""
        self._hosts += 1
        number, port = self._hosts, f"port{self._hosts}"
        host = self._namespace(number, f"10.0.0.{number}")
        peer = f"name eth0 mtu {_MTU} netns {host.namespace}"
        self._switch.ip(f"link add {port} up mtu {_MTU} type veth peer {peer}")
        host.ip(f"address add {host.address}/24 dev eth0")
        host.ip("link set eth0 up")
        host.ip("link set lo up")
        bridge = self._delay_line(number, delay_ms) if delay_ms else "lan"
        self._switch.ip(f"link set {port} master {bridge}")
        return host

    def start(self, host, function, *arguments):
        """Calls `function` on `host`, in a process that stays until the network is closed."""
        process = _PROCESSES.Process(target=_stay, args=(host.namespace, function, arguments))
        process.start()
        self._cleanup.callback(process.join)
        self._cleanup.callback(process.kill)

    def serve(self, ps, workers, delay_ms=0):
        """A plain TensorFlow server on a host for each task. Returns each job's hosts."""
        hosts = {
            "ps": [self.add_host(delay_ms) for _ in range(ps)],
            "worker": [self.add_host() for _ in range(workers)],
        }
        for job, members in hosts.items():
            for number, host in enumerate(members):
                self.start(host, plain_server, spec_of(hosts), job, number)
        return hosts

    def _namespace(self, suffix, address):
        name = f"{self._name}-{suffix}"
        _ip(f"netns add {name}")
        self._cleanup.callback(_ip, f"netns delete {name}")
        return Host(name, address)

    def _delay_line(self, number, delay_ms):
        """A bridge that reaches the LAN through `_relay`, since not every kernel has netem."""
        bridge, near, far = f"slow{number}", f"near{number}", f"far{number}"
        self._switch.ip(f"link add {bridge} up type bridge")
        for tap, master in ((near, bridge), (far, "lan")):
            self._switch.ip(f"tuntap add {tap} mode tap")
            self._switch.ip(f"link set {tap} up mtu {_MTU} master {master}")
        self.start(self._switch, _relay, far, near, delay_ms / 1000)
        return bridge


def spec_of(hosts):
    return {job: [f"{host.address}:{PORT}" for host in members] for job, members in hosts.items()}


def plain_server(spec, job, number):
    import tensorflow as tf

    return tf.distribute.Server(spec, job, number)


def _relay(far, near, delay_s):
    """Passes frames between two taps, holding back those from `far`."""
    names = far, near
    far, near = taps = [os.open("/dev/net/tun", os.O_RDWR) for _ in names]
    for tap, name in zip(taps, names, strict=True):
        fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _PLAIN_TAP))

    def forever():
        held = deque()
        while True:
            wait_s = max(held[0][0] - time.monotonic(), 0) if held else None
            ready = select.select(taps, [], [], wait_s)[0]
            if near in ready:
                os.write(far, os.read(near, 1 << 16))
            if far in ready:
                held.append((time.monotonic() + delay_s, os.read(far, 1 << 16)))
            while held and held[0][0] <= time.monotonic():
                os.write(near, held.popleft()[1])

    threading.Thread(target=forever, daemon=True).start()


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True)


def _enter(namespace):
    with open(f"/run/netns/{namespace}") as handle:
        if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot enter {namespace}")
    for proxy in ("grpc_proxy", "https_proxy", "http_proxy"):  # none can be reached from here
        os.environ.pop(proxy, None)


def _stay(namespace, function, arguments):
    _enter(namespace)
    _kept = function(*arguments)
    multiprocessing.parent_process().join()
    os._exit(0)
