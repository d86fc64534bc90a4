"""A fix must work when followed, and be safe to paste whatever the snapshot holds."""

import itertools
import json
import re
import shlex
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from set_ups import (
    CPU_TORCH,
    FROM_TURING,
    LINUX,
    TORCH,
    UP_TO_HOPPER,
    WINDOWS,
    card,
    cudnn,
    driver,
    faults_of,
    findings_of,
    set_up,
    tensorflow_2_3_on_windows,
    toolkit,
)

from fulltilt.doctor.report import print_report
from fulltilt.doctor.rules import diagnose
from fulltilt.doctor.shell import Shell
from fulltilt.doctor.snapshot import read_snapshot


def commands_in(fix):
    return [line.strip() for line in fix.splitlines() if line.startswith("    ")]


def after_following(snapshot, fix):
    """What the driver and pip steps would leave. The lists of kernels here do not come from doctor's tables."""
    packages = dict(snapshot["packages"])
    if update := re.match(r"Install NVIDIA driver ([\d.]+)", fix):
        snapshot = snapshot | {"driver": driver(update[1])}
    for _, _, _, action, *words in (shlex.split(line) for line in commands_in(fix) if " pip " in line):
        if action == "uninstall":
            packages = {name: found for name, found in packages.items() if name not in words}
            continue
        variant = words[-1].rpartition("/")[2]
        for name, _, version in (word.partition("==") for word in words[:-2]):
            assert name not in packages  # pip would keep it
            packages[name] = {"version": f"{version.replace('*', '0') or '0.29.2'}+{variant}"}
        archs = UP_TO_HOPPER[:-1] if variant < "cu118" else UP_TO_HOPPER if variant <= "cu126" else FROM_TURING
        packages["torch"] |= {"cuda": f"{variant[2:-1]}.{variant[-1]}", "archs": archs}
        packages[f"nvidia-cublas-{variant[:4]}"] = {}
    return snapshot | {"packages": packages}


@pytest.mark.parametrize("system", [LINUX, WINDOWS])
@pytest.mark.parametrize(
    "torch",
    [CPU_TORCH, TORCH, {"version": "2.5.1+cu130", "cuda": "13.0", "archs": FROM_TURING}],
    ids=["cpu", "12", "13"],
)
def test_the_recommended_torch_clears_the_finding(system, torch):
    packages = {"torch": torch, "torchvision": "0.20.1", f"nvidia-cublas-cu{torch.get('cuda', '12')[:2]}": "1.0"}
    followed = 0
    for capability, version, python in itertools.product(
        ["5.2", "6.1", "7.0", "7.5", "8.9", "9.0", "12.0"], ["470.86", "535.54", "580.88"], ["3.9", "3.12", "3.13"]
    ):
        snapshot = set_up(packages, os=system, gpus=[card(capability)], driver=driver(version), python=python)
        for code in faults_of(snapshot):
            fixed = after_following(snapshot, findings_of(snapshot)[code].fix)
            assert list(findings_of(fixed)) == ["healthy"], (capability, version, python)
            followed += 1
    assert followed > 20


def test_no_build_is_recommended_where_none_fits():
    fix = findings_of(set_up({"torch": CPU_TORCH}, gpus=[card("3.0")]))["cpu-only-build"].fix
    assert "No build of torch" in fix
    assert commands_in(fix) == []


def test_a_newer_driver_is_not_recommended_for_a_card_that_cuda_has_dropped():
    snapshot = set_up({"torch": "2.11.0+cu130"}, gpus=[card("6.1")])
    fix = findings_of(snapshot)["driver-too-old"].fix
    assert "whl/cu126" in fix
    assert "driver" not in fix


@pytest.mark.parametrize("folder", ["/opt/my cuda", "/a/$(touch x)`touch x`;touch x", '/it\'s "here"', "~/cu da"])
def test_a_real_shell_takes_a_folder_as_text(folder, tmp_path):
    snapshot = set_up(toolkits=[toolkit("11.8"), toolkit("12.4", on_path=False, path=folder)])
    script = [*commands_in(findings_of(snapshot)["nvcc-torch-mismatch"].fix), 'echo "$CUDA_PATH|$LD_LIBRARY_PATH"']
    done = subprocess.run(
        ["/bin/sh", "-c", "\n".join(script)], env={"HOME": "/h o"}, cwd=tmp_path, capture_output=True, text=True
    )
    expected = folder.replace("~", "/h o")
    assert (done.stdout, done.stderr) == (f"{expected}|{expected}/lib64\n", "")
    assert list(tmp_path.iterdir()) == []


def after_running(fix, *variables, **env):
    script = [*commands_in(fix), *(f'echo "${name}"' for name in variables)]
    done = subprocess.run(["/bin/sh", "-c", "\n".join(script)], env=env, capture_output=True, text=True, check=True)
    return dict(zip(variables, done.stdout.splitlines(), strict=True))


def test_a_fix_works_although_the_snapshot_has_no_names():
    snapshot = set_up({"cupy-cuda12x": "13.3.0"}, toolkits=[toolkit("12.4", on_path=False, path="/scratch/<user>/cu")])
    fix = findings_of(snapshot)["library-not-on-path"].fix
    assert after_running(fix, "LD_LIBRARY_PATH", USER="ada") == {"LD_LIBRARY_PATH": "/scratch/ada/cu/lib64"}

    snapshot = set_up(cudnn=[cudnn("9.0.0", path="~/dnn")], env={"LD_LIBRARY_PATH": "/home/<user>/lib:~/dnn/:/x"})
    fix = findings_of(snapshot)["cudnn-shadowed"].fix
    left = after_running(fix, "LD_LIBRARY_PATH", HOME="/home/ada", LD_LIBRARY_PATH="/home/bob/lib:/home/ada/dnn/:/x")
    assert left == {"LD_LIBRARY_PATH": "/home/bob/lib:/x"}


def test_leaving_out_an_old_card_clears_the_finding():
    snapshot = set_up(gpus=[card("8.6"), card("3.5"), card("7.5")])
    env = after_running(findings_of(snapshot)["arch-unsupported"].fix, "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
    assert env == {"CUDA_VISIBLE_DEVICES": "0,2", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    assert faults_of(snapshot | {"env": env}) == []


@pytest.mark.parametrize(
    ("snapshot", "wanted", "unwanted"),
    [
        (
            set_up({"cupy-cuda12x": "13.3.0"}, toolkits=[toolkit("13.0")]),
            "Install the CUDA 12.4 toolkit",
            "cupy-cuda13x",
        ),
        (set_up({"cupy-cuda13x": "14.0.1"}, toolkits=[toolkit("13.0")]), '"cupy-cuda12x[ctk]"', "cupy-cuda11x"),
        (
            set_up({"jax-cuda13-plugin": "0.8.0", "nvidia-cudnn-cu13": "9.13.0"}),
            "uninstall -y jax-cuda13-plugin nvidia-cudnn-cu13",
            "jax[cuda13]",
        ),
        (set_up({"tensorflow": "2.16.0rc0"}), "tensorflow[and-cuda]==2.16.*", "2.16.0"),
        (tensorflow_2_3_on_windows(toolkits=[], cudnn=[]), r"into C:\Program Files\NVIDIA GPU", "/usr"),
        (
            set_up(os=LINUX | {"distribution": "arch"}, gpus=[card("6.1")], driver=driver("470.86")),
            "branch 580 at most",
            "nvidia-open",
        ),
        (
            set_up(
                {"torch": "2.5.1+cu118"}, toolkits=[toolkit("11.8")], host_compiler={"name": "gcc", "version": "13"}
            ),
            "g++-11",
            "CUDA 12",
        ),
    ],
)
def test_a_fix_does_not_lead_to_the_next_fault(snapshot, wanted, unwanted):
    fixes = "\n".join(finding.fix for finding in findings_of(snapshot).values())
    assert wanted in fixes
    assert unwanted not in fixes


def test_powershell_gets_literal_strings():
    quote = Shell(is_windows=True).quote
    assert quote("C:\\$(calc) it's \u2019") == "'C:\\$(calc) it''s \u2019\u2019'"
    assert quote(r"%USERPROFILE%\cuda") == r"($env:USERPROFILE + '\cuda')"
    assert quote(r"D:\<user>\cuda") == r"('D:\' + $env:USERNAME + '\cuda')"


def places_in(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield from [(*path, key)] if isinstance(item, str) else places_in(item, (*path, key))


TRIAL = {"outcome": "finished", "error": "x", "devices": [{"device": "cuda:0", "is_gpu": True, "error": "x"}]}
CROWDED = set_up(
    {
        "torch": TORCH | {"trial": TRIAL},
        "torchvision": "0.20.1+cu124",
        "tensorflow": {"version": "2.4.1", "cuda": "11.0", "cudnn": "8"},
        "jax": "0.4.13",
        "jaxlib": "0.4.13+cuda12",
        "cupy-cuda12x": "14.0.1",
        "nvidia-cudnn-cu12": "9.1.0",
    },
    gpus=[card(), {"vendor": "amd", "gfx": "gfx1031"}],
    driver=driver("550.54.14", cuda="12.4", error="x"),
    toolkits=[toolkit("11.2", newest_compiler={"gcc": "10"}), toolkit("12.4", on_path=False)],
    cudnn=[cudnn("9.0.0"), cudnn("8.1.0", on_path=False)],
    host_compiler={"name": "gcc", "version": "13.2"},
    env={"CUDA_VISIBLE_DEVICES": "0", "LD_LIBRARY_PATH": "/opt/cudnn-9.0.0/lib", "HSA_OVERRIDE_GFX_VERSION": "10.3.0"},
)
JETSON = CROWDED | {"gpus": [card("8.7")], "jetson": {"model": "Orin", "l4t": "36.4.3", "may_open_gpu": False}}
NVSWITCH = set_up(
    fabric={"switches": 4, "manager_version": "550.90.07", "manager_running": False},
    cpu_kernels={"build_error": "x", "error": "x"},
    env={"FULLTILT_ISA": "avx2"},
)
ODD_TEXT = st.one_of(
    st.sampled_from(
        ["", "N/A", "0", "2", "12", "1.", "9" * 5000, "\u0663.\u0661", "\x1b[2J\n    rm x", "[/b]", "2rc1"]
    ),
    st.from_regex(r"[0-9]{1,3}(\.[0-9]{1,2}){0,3}(a0|\.dev1|\+cu1[0-9]{0,2}|\+cpu)?", fullmatch=True),
    st.text(max_size=8),
)


@settings(max_examples=300)
@given(st.sampled_from([CROWDED, JETSON, NVSWITCH, tensorflow_2_3_on_windows(), set_up()]), st.data())
def test_no_text_in_a_snapshot_crashes_a_rule_or_reaches_the_terminal_raw(tmp_path_factory, snapshot, data):
    snapshot = json.loads(json.dumps(snapshot))
    places = [place for place in places_in(snapshot) if place[-1] != "outcome"]
    for *parents, key in data.draw(st.lists(st.sampled_from(places), min_size=1, max_size=6)):
        holder = snapshot
        for parent in parents:
            holder = holder[parent]
        is_required = key in ("system", "vendor", "device") or parents[:1] in (["host_compiler"], ["visual_studio"])
        holder[key] = data.draw(ODD_TEXT if is_required else st.none() | ODD_TEXT)
    path = tmp_path_factory.getbasetemp() / "mutated.json"
    path.write_text(json.dumps(snapshot))

    findings = diagnose(read := read_snapshot(path))
    print_report(read, findings)
    assert findings
    for finding in findings:
        assert (finding.message + finding.fix.replace("\n", "")).isprintable()
        assert not any(command.startswith("rm") for command in commands_in(finding.fix))
