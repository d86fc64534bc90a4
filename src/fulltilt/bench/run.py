"""Measures every device."""

import logging
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial

import numpy as np
import psutil
import torch

from fulltilt import __version__
from fulltilt.bench import peers, sweep, training
from fulltilt.bench.arrays import DeviceArrays, TorchArrays, array_tasks
from fulltilt.bench.report import FORMAT_VERSION, DeviceReport, Machine, Report, training_name
from fulltilt.bench.timing import Task, WrongResultError, race
from fulltilt.bench.workloads import WORKLOADS
from fulltilt.compute.devices import backend_for, devices
from fulltilt.engine import extension
from fulltilt.errors import FulltiltError, InputError, describe
from fulltilt.hardware.cores import available_cores
from fulltilt.hardware.processor import processor_name
from fulltilt.training.runtime import thread_count

logger = logging.getLogger(__name__)


def run_benchmark(wanted: Sequence[str], *, with_peers: bool) -> Report:
    """Of the devices with these ids, or of all."""
    if with_peers and not peers.installed_peers():
        raise InputError("Neither TensorFlow nor JAX is installed here. Install one, or drop --peers.")
    machine = Machine(processor_name(), available_cores(), psutil.virtual_memory().total, platform.platform(terse=True))
    for_torch = _torch_devices(machine)
    found = for_torch | {
        each.id: DeviceReport(each.name, each.memory_bytes) for each in devices() if each.id not in for_torch
    }
    wanted = [name if name in found else f"{name}:0" if f"{name}:0" in found else name for name in wanted]
    if unknown := [name for name in wanted if name not in found]:
        raise InputError(f"This machine has no device {unknown[0]!r}. Choose from: {', '.join(found)}.")
    chosen = {name: device for name, device in found.items() if name in wanted or not wanted}
    versions = {"fulltilt": __version__, "python": platform.python_version()}
    versions |= {"torch": str(torch.__version__), "numpy": np.__version__}
    report = Report(FORMAT_VERSION, datetime.now(UTC).isoformat(timespec="seconds"), machine, versions, chosen)

    with thread_count():
        for name, device in chosen.items():
            if name in for_torch:
                _measure_with_torch(name, device, with_peers)
        _sweep(report, gpus=sum(name.startswith("cuda") for name in chosen if name in for_torch))
        for name, device in chosen.items():
            if name not in for_torch:
                _measure_device_arrays(name, device)
    return report


def _torch_devices(machine: Machine) -> dict[str, DeviceReport]:
    kernels = {"fulltilt kernels": "none" if extension.load() else extension.kernels.name}
    found = {"cpu": DeviceReport(machine.processor, machine.memory_bytes, kernels)}
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is None:
        return found
    for index in range(torch.accelerator.device_count()):
        device = found[f"{accelerator.type}:{index}"] = DeviceReport(accelerator.type)
        with suppress(AttributeError):  # Apple's has no properties
            properties = torch.get_device_module(accelerator).get_device_properties(index)
            device.name, device.memory_bytes = properties.name, properties.total_memory
        if accelerator.type == "cuda":
            libraries = {"cuda": torch.version.cuda, "rocm": torch.version.hip, "cudnn": torch.backends.cudnn.version()}
            device.versions = {name: str(version) for name, version in libraries.items() if version}
    return found


def _measure_with_torch(name: str, device: DeviceReport, with_peers: bool) -> None:
    logger.info(f"{name}: products and bandwidth")
    arrays = TorchArrays(place := torch.device(name))
    _race(device, array_tasks(arrays, is_host=name == "cpu", memory_bytes=device.memory_bytes), arrays.wait)
    for kind, workload in WORKLOADS.items():
        logger.info(f"{name}: training the {kind} network")
        tasks: dict[str, Callable[[], Task]] = {
            training_name(kind, trainer): partial(training.training_task, workload, trainer, place)
            for trainer in (training.OURS, training.TUNED)
        }
        _race(device, tasks, arrays.wait)
        for module in peers.installed_peers() if with_peers else []:
            logger.info(f"{name}: the same in {peers.PEERS[module]}")
            with _noting_trouble(device, row := training_name(kind, peers.PEERS[module])):
                evidence, rate, device.versions[module] = peers.run_peer(module, name, kind)
                training.check(workload, evidence)
                device.rates[row] = rate


def _measure_device_arrays(name: str, device: DeviceReport) -> None:
    logger.info(f"{name}: products and bandwidth, after compiling them")
    with _noting_trouble(device, "device"):
        device.versions = backend_for(name).versions()
        arrays = DeviceArrays(name)
        _race(device, array_tasks(arrays, is_host=False, memory_bytes=device.memory_bytes), arrays.wait)
    device.skipped["training"] = "PyTorch cannot use this device."


def _sweep(report: Report, gpus: int) -> None:
    """Only with the CPU, since speed-ups refer to one thread of it."""
    ours, cores = training_name(sweep.WORKLOAD, training.OURS), report.machine.cores
    if "cpu" not in report.devices or ours not in report.devices["cpu"].rates:
        return
    for setting in sweep.settings_for(cores, gpus):
        logger.info(f"sweep: {setting}")
        device = next(each for name, each in report.devices.items() if name.startswith(setting.device))
        with _noting_trouble(device, f"sweep {setting}"):
            share = setting.workers * setting.threads / cores if setting.device == "cpu" else 1
            guess = device.rates.get(ours, report.devices["cpu"].rates[ours]).value * share
            report.sweep.append(sweep.measure(setting, guess, cores, next(iter(report.sweep), None)))
    report.recommended = sweep.recommend(report.sweep) if report.sweep else None


def _race(device: DeviceReport, makers: dict[str, Callable[[], Task]], wait: Callable[[], None]) -> None:
    tasks = {}
    for name, make in makers.items():
        with _noting_trouble(device, name):
            tasks[name] = make()
    with _noting_trouble(device, ", ".join(tasks)):
        device.rates |= race(tasks, wait)


@contextmanager
def _noting_trouble(device: DeviceReport, name: str) -> Iterator[None]:
    """One measurement's trouble does not cost the others."""
    try:
        yield
    except InputError as error:
        device.skipped[name] = str(error)
    except Exception as error:
        device.failed[name] = str(error) if isinstance(error, WrongResultError | FulltiltError) else describe(error)
