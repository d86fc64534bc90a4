"""Joins the job that torchrun or srun started."""

import ipaddress
import json
import os
import socket
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from typing import NoReturn

import torch
import torch.distributed as dist

from fulltilt.errors import InputError, WorkerError
from fulltilt.launchers import Launch
from fulltilt.training.workers.backends import FOREVER, LOOPBACK, connect
from fulltilt.training.workers.placement import USE_FEWER, Placement, Ranks
from fulltilt.training.workers.process_group import ProcessGroup
from fulltilt.training.workers.watchdog import Watchdog

_POLL_SECONDS = 0.01


@contextmanager
def launched_group(placement: Placement, launch: Launch) -> Iterator[ProcessGroup]:
    ranks, watchdog = placement.ranks, Watchdog()
    watchdog.start(_exit_for_restart)
    group = ProcessGroup(ranks, placement.device, None, watchdog)
    try:
        with watchdog.patient(), group.talking():
            store = _fresh_part_of(_job_store(launch), ranks)
            ranks = _counted_by_host(store, ranks, launch, _name_of_gpu(placement.device))
            backends = connect(store, ranks, placement.device, _address(store, launch))
            group = ProcessGroup(ranks, placement.device, backends, watchdog)
        yield group
        # Leaving first would break connections that others still read from.
        with watchdog.patient(), watchdog.waiting(), suppress(RuntimeError):  # the store may leave with worker 0
            store.set(f"done/{ranks.rank}", "")
            store.wait([f"done/{rank}" for rank in range(ranks.size)])
    finally:
        group.close()


@cache
def _job_store(launch: Launch) -> dist.Store:
    if launch.launcher == "torchrun":
        return dist.PrefixStore("fulltilt", next(dist.rendezvous("env://"))[0])
    is_one_host = launch.local_size == launch.size
    listener = None if launch.rank else _listen(LOOPBACK if is_one_host else "", launch.port)
    host = LOOPBACK if is_one_host or not launch.rank else _resolved(launch)
    store = dist.TCPStore(
        host, launch.port, None, not launch.rank, FOREVER, wait_for_workers=False, master_listen_fd=listener
    )
    # So that a worker which reaches another job's port never joins that.
    return dist.PrefixStore(f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}", store)


def _listen(address: str, port: int) -> int:
    is_dual = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual else socket.AF_INET
    try:
        return socket.create_server((address, port), family=family, dualstack_ipv6=is_dual).detach()
    except OSError as error:
        raise InputError(
            f"The workers cannot meet on port {port}: {os.strerror(error.errno or 0)}. Set MASTER_PORT to a free one."
        ) from None


def _resolved(launch: Launch) -> str:
    try:
        return str(min(socket.getaddrinfo(launch.first_host, None, type=socket.SOCK_DGRAM))[4][0])  # IPv4 before IPv6
    except OSError as error:
        raise InputError(
            f"The first host, {launch.first_host}, cannot be found: {error.strerror}. Set MASTER_ADDR to its address."
        ) from None


def _name_of_gpu(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def _counted_by_host(store: dist.Store, ranks: Ranks, launch: Launch, gpu: str | None) -> Ranks:
    """With the true local rank, which a launcher may hide. NCCL cannot put two workers on one GPU."""
    store.set(f"place/{ranks.rank}", json.dumps([launch.host, gpu]))
    places = list(map(json.loads, store.multi_get([f"place/{rank}" for rank in range(ranks.size)])))
    for rank, place in enumerate(places):
        if place[1] and (first := places.index(place)) < rank:
            raise InputError(f"Workers need a GPU each, but {first} and {rank} were given the same one. {USE_FEWER}")
    return replace(ranks, local_rank=sum(host == launch.host for host, _ in places[: ranks.rank]))


def _fresh_part_of(store: dist.Store, ranks: Ranks) -> dist.Store:
    """A prefix that all workers agree on, and that no earlier attempt has used.

    torchrun keeps its store across restarts, with the addresses of dead workers in it, and hosts count restarts
    differently. So worker 0 answers each worker's random greeting, until all have confirmed its own.
    """
    token = uuid.uuid4().hex
    if ranks.rank:
        store.set(f"greeting/{ranks.rank}", token)
        token = store.get(f"answer/{token}").decode()
        store.set(f"{token}/confirmed/{ranks.rank}", "")
    else:
        while missing := [rank for rank in range(1, ranks.size) if not store.check([f"{token}/confirmed/{rank}"])]:
            for rank in missing:
                if store.check([f"greeting/{rank}"]):
                    store.set(f"answer/{store.get(f'greeting/{rank}').decode()}", token)
            time.sleep(_POLL_SECONDS)
    return dist.PrefixStore(token, store)


def _address(store: dist.Store, launch: Launch) -> str | None:
    """This host's address on the way to the first. Gloo would go by the host's name, which often means loopback."""
    if launch.local_size == launch.size:
        return LOOPBACK
    store.set(f"first-host/{launch.rank}", _resolved(launch))
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return None
    # The first host may know itself only as loopback, but the others cannot.
    seen = [store.get(f"first-host/{rank}").decode() for rank in (launch.rank, *range(launch.size))]
    target = min(seen, key=lambda address: ipaddress.ip_address(address).is_loopback)
    with socket.socket(socket.AF_INET6 if ":" in target else socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((target, launch.port))  # only looks the route up
        return str(route.getsockname()[0])


def _exit_for_restart(error: WorkerError) -> NoReturn:
    """The training thread is blocked. The other workers end once one has exited."""
    print(f"error: {error}", file=sys.stderr, flush=True)
    os._exit(error.exit_status)
