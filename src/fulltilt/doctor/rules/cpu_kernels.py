"""fulltilt's own compiled kernels."""

from collections.abc import Iterator

from fulltilt.doctor.finding import Finding, commands, listed, quoted_error, steps
from fulltilt.doctor.instruction_sets import OFF, SWITCH, instruction_set_in_use, wanted_instruction_set
from fulltilt.doctor.machine import Machine

_QUOTED_LINES = 3


def kernels_missing(machine: Machine) -> Iterator[Finding]:
    kernels = machine.snapshot.cpu_kernels
    if kernels is None or kernels.instruction_sets:
        return
    if kernels.build_error:
        errors = [line for line in kernels.compiler_output if "error" in line.lower()] or kernels.compiler_output
        said = " ".join([kernels.build_error, *errors[-_QUOTED_LINES:]])
        cause = f"The build left them out.{quoted_error(said, most=600)}"
    else:
        cause = f"Their extension does not load.{quoted_error(kernels.error)}"
    message = f"fulltilt's CPU kernels are missing, so training on the CPU works, but at PyTorch's speed. {cause}"
    fix = steps(
        "Install a prebuilt wheel of fulltilt. Or reinstall it from source, in the folder of its sources:",
        commands(machine.shell.pip("install --force-reinstall --no-deps --no-cache-dir .")),
        "The build uses GCC or Clang, or else takes Clang from the ziglang package. "
        "It also needs Python's headers (python3-dev on Ubuntu or Debian).",
    )
    yield Finding("cpu-kernels-missing", "warning", message, fix)


def unusable_setting(machine: Machine) -> Iterator[Finding]:
    kernels, wanted = machine.snapshot.cpu_kernels, wanted_instruction_set(machine.snapshot)
    if kernels and kernels.instruction_sets and wanted != OFF and instruction_set_in_use(machine.snapshot) is None:
        message = (
            f'{SWITCH} is "{wanted}", but this processor has only the kernels {listed(kernels.instruction_sets)}. '
            "fulltilt will refuse to train on the CPU."
        )
        fix = steps("Unset it, to get the fastest of them:", commands(machine.shell.unset(SWITCH)))
        yield Finding("cpu-kernels-setting", "warning", message, fix)


RULES = kernels_missing, unusable_setting
