"""Reading tools' output, and taking private details out."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stand_in_machines import BANNERS, UUIDS, cim_listing, cudnn_header, nvcc_banner

from fulltilt.doctor.probe.cards import cards_in_cim, cards_in_profile
from fulltilt.doctor.probe.compilers import compiler_in_banner
from fulltilt.doctor.probe.cudnn import version_in_header
from fulltilt.doctor.probe.driver import cards_in_query, versions_in_banner
from fulltilt.doctor.probe.loader import libraries_in_cache
from fulltilt.doctor.probe.machine import Machine
from fulltilt.doctor.probe.privacy import cleaner
from fulltilt.doctor.probe.toolkits import newest_compilers, release_in_nvcc_banner, release_in_runtime_name
from fulltilt.doctor.snapshot import Compiler, Gpu
from fulltilt.hardware.processor import name_in_listing

HOST_CONFIG = """\
#if __GNUC__ > 12

#error -- unsupported GNU version! gcc versions later than 12 are not supported!
#endif /* __GNUC__ > 12 */
#if (__clang_major__ >= 16) || (__clang_major__ < 3)
#error -- unsupported clang version!
#if _MSC_VER < 1910 || _MSC_VER >= 1940
#error -- unsupported Microsoft Visual Studio version!
#elif _MSC_VER >= 1910 && _MSC_VER < 1910
#pragma message("support for this version of Microsoft Visual Studio has been deprecated!")
#if _MSC_VER >= 1500
"""
CACHE = "\tlibcuda.so.1 (libc6,x86-64) => /lib/x86_64-linux-gnu/libcuda.so.1\n\tlibcuda.so.1 (libc6) => /lib32/x.so\n"
READINGS = [
    (versions_in_banner, BANNERS["352"], ("352.79", None)),
    (versions_in_banner, BANNERS["550"], ("550.107.02", "12.4")),
    (versions_in_banner, BANNERS["wsl"], ("516.94", "11.7")),
    (versions_in_banner, BANNERS["615"], ("615.71.09", "13.4")),
    (cards_in_query, f"{UUIDS[0]}, Tesla K80, [N/A]\n", [(Gpu("nvidia", "Tesla K80"), UUIDS[0])]),
    (cards_in_query, "No devices were found\n", []),
    (cards_in_cim, "WARNING: slow\n" + cim_listing(("Radeon 780M", "VEN_1002&DEV_15BF")), [Gpu("amd", "Radeon 780M")]),
    (cards_in_cim, cim_listing(("VMware SVGA 3D", "VEN_15AD&DEV_0405")), []),
    (cards_in_profile, '{"SPDisplaysDataType": [{"sppci_model": "Apple M1"}]}', [Gpu("apple", "Apple M1")]),
    (libraries_in_cache, CACHE, ["/lib/x86_64-linux-gnu/libcuda.so.1"]),
    (newest_compilers, HOST_CONFIG, {"gcc": "12", "clang": "15", "msvc": "19.39"}),
    (newest_compilers, "#if _MSC_VER < 1600 || _MSC_VER > 1911\n\n#error -- unsupported", {"msvc": "19.11"}),
    (release_in_nvcc_banner, nvcc_banner("9.1.85"), "9.1"),
    (release_in_runtime_name, "cudart64_90.dll", "9.0"),
    (release_in_runtime_name, "cudart64_101.dll", "10.1"),
    (release_in_runtime_name, "cudart64_110.dll", "11"),
    (release_in_runtime_name, "libcudart.so.11.0", "11"),
    (release_in_runtime_name, "libcudart.so.12.2.140", "12.2"),
    (version_in_header, cudnn_header(7, 6, 5), "7.6.5"),
    (compiler_in_banner, "gcc version 4.8.5 20150623 (Red Hat 4.8.5-44) (GCC)", Compiler("gcc", "4.8.5")),
    (compiler_in_banner, "Ubuntu clang version 14.0.0-1ubuntu1.1", Compiler("clang", "14.0.0")),
    (compiler_in_banner, "C/C++-Optimierungscompiler Version 19.38.33134 für x64", Compiler("msvc", "19.38.33134")),
    (compiler_in_banner, "用于 x64 的 Microsoft (R) C/C++ 优化编译器 19.29.30133 版", Compiler("msvc", "19.29.30133")),
    (name_in_listing, "cpu family\t: 25\nmodel name\t: AMD EPYC 7R13 Processor\n", "AMD EPYC 7R13 Processor"),
    (name_in_listing, "CPU part\t: 0xd0c\nCPU(s): 64\n  Model name:   Neoverse-N1\n", "Neoverse-N1"),
]  # fmt: skip


@pytest.mark.parametrize(("read", "text", "expected"), READINGS)
def test_reading(read, text, expected):
    assert read(text) == expected


@given(st.integers(0, 200), st.integers(0, 20), st.text(max_size=8))
def test_damaged_output_raises_nothing(start, length, noise):
    for read, text, expected in READINGS:
        cut = start % len(text)
        assert isinstance(read(text[:cut] + noise + text[cut + length :]), (type(expected), type(None)))


@given(st.sampled_from(["Driver", "KMD"]), st.from_regex(r"[3-9][0-9]{2}(\.[0-9]{2,3}){1,2}", fullmatch=True))
def test_any_driver_version(label, version):
    assert versions_in_banner(f"| NVIDIA-SMI 999.99   {label} Version: {version}  CUDA Version: N/A |") == (
        version,
        None,
    )


@given(st.lists(st.tuples(st.from_regex(r"[A-Z][\w ,-]{0,20}[A-Z]", fullmatch=True), st.integers(30, 129)), max_size=4))
def test_any_cards(cards):
    expected = [Gpu("nvidia", name, str(capability / 10)) for name, capability in cards]
    output = "".join(f"{UUIDS[0]}, {card.name}, {card.compute_capability}\n" for card in expected)
    assert [card for card, _ in cards_in_query(output)] == expected


def clean(text, system="Linux", **env):
    machine = Machine(system, env=env, root=Path("/nowhere"))
    machine.own_names = lambda: ([], ["node17.lab.example"])
    return cleaner(machine)(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/ana/lib:/home/anabel/lib:/scratch/ana_cuda", "~/lib:/home/<user>/lib:/scratch/<user>_cuda"),
        ("/mnt/c/Users/Ana Silva/cuda", "/mnt/c/Users/<user>/cuda"),
        ("cannot analyse banana", "cannot analyse banana"),
        ("host node17.lab.example, or node17", "host <host>, or <host>"),
        (r"\\files\tools\cuda", r"\\<host>\tools\cuda"),
        ("rejected swordfish99", "rejected <secret>"),
        ("https://bob:p@ss@proxy/x?api_key=abc&y", "https://<secret>@proxy/x?api_key=<secret>&y"),
        ("with hf_" + "a" * 30, "with <secret>"),
        (f"{UUIDS[0]} is not GPU-enabled", "GPU-<uuid> is not GPU-enabled"),
    ],
)
def test_private_details(text, expected):
    assert clean(text, HOME="/home/ana", USER="ana", WANDB_API_KEY="swordfish99") == expected


def test_windows_home_in_any_spelling():
    text = r"c:\users\ana\a 'C:\\Users\\Ana\\b' C:/Users/Ana/c C:\Users\ANASIL~1\d"
    expected = r"%USERPROFILE%\a '%USERPROFILE%\\b' %USERPROFILE%/c C:\Users\<user>\d"
    assert clean(text, "Windows", USERPROFILE=r"C:\Users\Ana") == expected


def test_stock_account_does_not_garble_paths():
    assert clean("/usr/local/nvidia/lib:/home/nvidia/lib", USER="nvidia") == "/usr/local/nvidia/lib:/home/<user>/lib"


@given(st.from_regex(r"zq[a-z0-9._é$+-]{1,8}", fullmatch=True))
def test_no_user_name_survives(user):
    text = f"/net/{user}/lib:/scratch/{user}:/tmp/build-{user}/x, owned by {user.upper()}"
    assert user not in clean(text, HOME=f"/net/{user}", USER=user).lower()
