"""Folder trees that the real probe takes for machines, and what real tools print."""

import json
import shutil
import sys
import textwrap
import venv
from pathlib import Path

from fulltilt.doctor.probe.machine import Machine
from fulltilt.doctor.probe.processes import Ran
from fulltilt.doctor.probe.survey import snapshot_of

UUIDS = ["GPU-5ba0a0d6-3f1c-9e57-21aa-0c4f6d1e8b77", "GPU-c91e44f2-7a08-b6d3-5e19-f2a7708c3d41"]
BANNERS = {
    "352": "| NVIDIA-SMI 352.79     Driver Version: 352.79         |",
    "451": "| NVIDIA-SMI 451.67       Driver Version: 451.67       CUDA Version: 11.0     |",
    "550": "| NVIDIA-SMI 550.107.02             Driver Version: 550.107.02     CUDA Version: 12.4     |",
    "wsl": "| NVIDIA-SMI 515.65.01    Driver Version: 516.94       CUDA Version: 11.7     |",
    "615": "| NVIDIA-SMI 615.71.09              KMD Version: 615.71.09     CUDA UMD Version: 13.4     |",
}
NOT_LOADED = (
    "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver. "
    "Make sure that the latest NVIDIA driver is installed and running.\n"
)
LINUX_LIBRARIES = "/usr/lib/x86_64-linux-gnu"
CUDA_10_1 = r"C:\Program Files\NVIDIA GPU Computing Toolkit\CUDA\v10.1"
STUDIO_2019 = r"C:\Program Files (x86)\Microsoft Visual Studio\2019\Community"
CUSTOMIZATIONS = STUDIO_2019 + r"\MSBuild\Microsoft\VC\v160\BuildCustomizations"
VSWHERE = r"C:\Program Files (x86)\Microsoft Visual Studio\Installer\vswhere.exe"
POWERSHELL = r"C:\Windows\System32\WindowsPowerShell\v1.0\powershell.exe"
WINDOWS_SMI = r"C:\Program Files\NVIDIA Corporation\NVSMI\nvidia-smi.exe"


class StandIn(Machine):
    """A tool is a file of its outputs. The Python environment is a real, empty one."""

    def __init__(self, folder, system, **env):
        super().__init__(system, "AMD64" if system == "Windows" else "x86_64", env, folder / "tree")
        venv.create(folder / "venv", symlinks=True)
        self.python = str(folder / "venv")
        self.site_packages = folder / "venv/lib/python{}.{}/site-packages".format(*sys.version_info)
        self.real_scripts = {"installed", "frameworks"}  # the others would see the cards of the real machine

    def run(self, program, *arguments):
        outputs = json.loads(self.read(program) or "{}")
        return next((Ran(0, text) for key, text in outputs.items() if key in " ".join(arguments)), Ran(127))

    def ask(self, script, *arguments, **options):
        return super().ask(script, *arguments, **options) if script in self.real_scripts else ({}, Ran(0))

    def own_names(self):
        return [], []

    def snapshot(self, only=()):
        return snapshot_of(self, self.python, only=only)

    def write(self, path, text=""):
        self.local(path).parent.mkdir(parents=True, exist_ok=True)
        self.local(path).write_text(text)

    def link(self, path, target):
        self.local(path).parent.mkdir(parents=True, exist_ok=True)
        self.local(path).symlink_to(target)

    def remove(self, path):
        (shutil.rmtree if self.local(path).is_dir() else Path.unlink)(self.local(path))

    def tool(self, path, outputs):
        """Each output under a part of the arguments that brings it about, or one for all."""
        self.write(path, json.dumps(outputs if isinstance(outputs, dict) else {"": outputs}))

    def library(self, folder, name, version, short=None):
        self.write(f"{folder}/{name}.so.{version}")
        self.link(f"{folder}/{name}.so.{short or version.partition('.')[0]}", f"{name}.so.{version}")

    def pci(self, slot, vendor, device, kind=0x030000, driver=None):
        folder = f"/sys/bus/pci/devices/0000:{slot:02x}:00.0"
        for name, number in {"vendor": vendor, "device": device, "class": kind}.items():
            self.write(f"{folder}/{name}", f"{number:#06x}\n")
        if driver:
            self.link(f"{folder}/driver", f"../../../bus/pci/drivers/{driver}")

    def ldconfig(self, *paths):
        lines = [f"\t{path.rpartition('/')[2]} (libc6,x86-64) => {path}\n" for path in paths]
        self.tool("/sbin/ldconfig", f"{len(paths)} libs found in cache `/etc/ld.so.cache'\n" + "".join(lines))

    def nvidia_smi(self, path, banner, *cards):
        """Each card is a name and a capability, which is None for a driver too old to give it."""
        named = [f"{uuid}, {name}" for uuid, (name, _) in zip(UUIDS, cards, strict=False)]
        full = "".join(f"{row}, {capability}\n" for row, (_, capability) in zip(named, cards, strict=True))
        refusal = 'Field "compute_cap" is not a valid field to query.\n'
        outputs = {"compute_cap": full if cards[0][1] else refusal, "--query-gpu": "\n".join(named) + "\n"}
        self.tool(path, {**outputs, "": f"Mon Apr 25 04:42:52 2022\n+{'-' * 77}+\n{BANNERS[banner]}\n"})

    def install(self, name, version, **modules):
        """Each module is the source of a package's __init__.py."""
        record = self.site_packages / f"{name.replace('-', '_')}-{version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        for module, source in modules.items():
            (self.site_packages / module).mkdir()
            (self.site_packages / module / "__init__.py").write_text(textwrap.dedent(source))


def cudnn_header(major, minor, patch):
    return f"#define CUDNN_MAJOR {major}\r\n#define CUDNN_MINOR {minor}\r\n#define CUDNN_PATCHLEVEL {patch}\r\n"


def nvcc_banner(version):
    release = version.rpartition(".")[0]
    return f"nvcc: NVIDIA (R) Cuda compiler driver\nCuda compilation tools, release {release}, V{version}\n"


def cim_listing(*cards):
    entries = [
        {"Name": name, "DeviceID": rf"PCI\{ids}&SUBSYS_37151462&REV_A1\4&2283F625&0&0019"} for name, ids in cards
    ]
    return json.dumps(entries[0] if len(entries) == 1 else entries, indent=4)


def linux_with_driver(folder, **env):
    machine = StandIn(folder, "Linux", **{"PATH": "/usr/bin", **env})
    machine.write("/etc/os-release", 'NAME="Ubuntu"\nVERSION_ID="22.04"\nID=ubuntu\nID_LIKE=debian\n')
    machine.pci(1, 0x10DE, 0x2204, driver="nvidia")
    machine.write("/sys/module/nvidia/version", "550.107.02\n")
    machine.write("/dev/nvidiactl")
    for name in ("libcuda", "libnvidia-ml"):
        machine.library(LINUX_LIBRARIES, name, "550.107.02", short="1")
    machine.nvidia_smi("/usr/bin/nvidia-smi", "550", ("NVIDIA GeForce RTX 3090", "8.6"))
    return machine


def windows_with_tensorflow_2_3(folder):
    path = rf"{CUDA_10_1}\bin;{CUDA_10_1}\libnvvp;C:\Windows\System32;C:\Users\Ana Silva\AppData\Local\Games"
    user = {"USERNAME": "Ana Silva", "USERPROFILE": r"C:\Users\Ana Silva"}
    machine = StandIn(folder, "Windows", PATH=path, CUDA_PATH=CUDA_10_1, CUDA_PATH_V10_1=CUDA_10_1, **user)
    machine.install("tensorflow", "2.3.0")

    cards = ("Intel(R) UHD Graphics 630", "VEN_8086&DEV_3E9B"), ("NVIDIA GeForce GTX 1650", "VEN_10DE&DEV_1F91")
    machine.tool(POWERSHELL, cim_listing(*cards))
    machine.write(r"C:\Windows\System32\nvcuda.dll")
    machine.nvidia_smi(WINDOWS_SMI, "451", ("GeForce GTX 1650", None))

    machine.write(CUDA_10_1 + r"\version.txt", "CUDA Version 10.1.243\r\n")
    machine.tool(CUDA_10_1 + r"\bin\nvcc.exe", nvcc_banner("10.1.243"))
    machine.write(CUDA_10_1 + r"\bin\cudart64_101.dll")
    for name in ("cublas", "cublasLt", "cufft", "curand", "cusolver", "cusparse"):
        machine.write(rf"{CUDA_10_1}\bin\{name}64_10.dll")
    limit = "#if _MSC_VER < 1700 || _MSC_VER >= 1930\r\n\r\n#error -- unsupported Microsoft Visual Studio version!\r\n"
    machine.write(CUDA_10_1 + r"\include\crt\host_config.h", limit)
    machine.write(CUDA_10_1 + r"\bin\cudnn64_7.dll")
    machine.write(CUDA_10_1 + r"\include\cudnn.h", cudnn_header(7, 6, 5))

    studio = {"installationPath": STUDIO_2019, "installationVersion": "16.7.30413.136"}
    machine.tool(VSWHERE, json.dumps([{**studio, "productId": "Microsoft.VisualStudio.Product.Community"}], indent=2))
    machine.write(STUDIO_2019 + r"\VC\Auxiliary\Build\Microsoft.VCToolsVersion.default.txt", "14.27.29110\r\n")
    machine.write(STUDIO_2019 + r"\VC\Tools\MSVC\14.27.29110\bin\Hostx64\x64\cl.exe")
    for name in ("CUDA 10.1.props", "CUDA 10.1.targets", "CUDA 10.1.xml", "Nvda.Build.CudaTasks.v10.1.dll"):
        machine.write(rf"{CUSTOMIZATIONS}\{name}")
    return machine
