"""Joins the job that torchrun started."""

import ipaddress
import os
import socket
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import NoReturn

import torch.distributed as dist

from fulltilt.errors import WorkerError
from fulltilt.training.workers.groups import LOOPBACK, connect
from fulltilt.training.workers.placement import Placement, Seat
from fulltilt.training.workers.team import Team
from fulltilt.training.workers.watchdog import Watchdog

_POLL_SECONDS = 0.01


@contextmanager
def torchrun_team(placement: Placement) -> Iterator[Team]:
    seat, watchdog = placement.seat, Watchdog()
    watchdog.start(_exit_for_restart)
    team = Team(seat, placement.device, None, watchdog)
    try:
        with watchdog.patient(), team.talking():
            store = _fresh_part_of(_job_store(), seat)
            team = Team(seat, placement.device, connect(store, seat, placement.device, _address(store, seat)), watchdog)
        yield team
        # Leaving first would break connections that others still read from.
        with watchdog.patient(), watchdog.waiting(), suppress(RuntimeError):  # the store may leave with worker 0
            store.set(f"done/{seat.rank}", "")
            store.wait([f"done/{rank}" for rank in range(seat.size)])
    finally:
        team.close()


@cache
def _job_store() -> dist.Store:
    store: dist.Store = next(dist.rendezvous("env://"))[0]
    return dist.PrefixStore("fulltilt", store)


def _fresh_part_of(store: dist.Store, seat: Seat) -> dist.Store:
    """A prefix that all workers agree on, and that no earlier attempt has used.

    torchrun keeps its store across restarts, with the addresses of dead workers in it, and hosts count restarts
    differently. So worker 0 answers each worker's random greeting, until all have confirmed its own.
    """
    token = uuid.uuid4().hex
    if seat.rank:
        store.set(f"greeting/{seat.rank}", token)
        token = store.get(f"answer/{token}").decode()
        store.set(f"{token}/confirmed/{seat.rank}", "")
    else:
        while missing := [rank for rank in range(1, seat.size) if not store.check([f"{token}/confirmed/{rank}"])]:
            for rank in missing:
                if store.check([f"greeting/{rank}"]):
                    store.set(f"answer/{store.get(f'greeting/{rank}').decode()}", token)
            time.sleep(_POLL_SECONDS)
    return dist.PrefixStore(token, store)


def _address(store: dist.Store, seat: Seat) -> str | None:
    """This host's address on the way to the first. Gloo would go by the host's name, which often means loopback."""
    if seat.local_size == seat.size:
        return LOOPBACK
    first_host = socket.getaddrinfo(os.environ["MASTER_ADDR"], None, type=socket.SOCK_DGRAM)
    store.set(f"first-host/{seat.rank}", str(min(first_host)[4][0]))  # IPv4 before IPv6
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return None
    # The first host may know itself only as loopback, but the others cannot.
    seen = [store.get(f"first-host/{rank}").decode() for rank in (seat.rank, *range(seat.size))]
    target = min(seen, key=lambda address: ipaddress.ip_address(address).is_loopback)
    with socket.socket(socket.AF_INET6 if ":" in target else socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((target, int(os.environ["MASTER_PORT"])))  # only looks the route up
        return str(route.getsockname()[0])


def _exit_for_restart(error: WorkerError) -> NoReturn:
    """The training thread is blocked. torchrun ends the other workers once one has exited."""
    print(f"error: {error}", file=sys.stderr, flush=True)
    os._exit(error.exit_status)
