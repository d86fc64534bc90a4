"""Two hosts, as network namespaces with the addresses 10.77.0.1 and 10.77.0.2, and a model to train on them."""

import os
import subprocess
from contextlib import contextmanager, suppress

import psutil
import pytest

MODEL = """
from torch import nn

def build():
    layers = [nn.Flatten(), nn.Linear(64, 32, bias=False), nn.BatchNorm1d(32), nn.Tanh(), nn.Dropout(0.2)]
    return nn.Sequential(*layers, nn.Linear(32, 3)).double()
"""


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@contextmanager
def two_hosts():
    names = [f"fulltilt-{os.getpid()}-{host}" for host in range(2)]
    try:
        try:
            for name in names:
                ip("netns", "add", name)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("making network namespaces needs iproute2 and root")
        ip("link", "add", "wire", "netns", names[0], "type", "veth", "peer", "name", "wire", "netns", names[1])
        for host, name in enumerate(names):
            ip("-n", name, "address", "add", f"10.77.0.{host + 1}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names:
            with suppress(OSError, subprocess.CalledProcessError):
                ip("netns", "delete", name)


def kill_all_of(parent):
    with suppress(psutil.NoSuchProcess):
        for process in [psutil.Process(parent.pid), *psutil.Process(parent.pid).children(recursive=True)]:
            process.kill()
    parent.wait()
