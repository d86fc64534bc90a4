"""Which of fulltilt's CPU kernels are in use. It follows the engine's choice, which doctor may not import."""

from fulltilt.doctor.snapshot import Snapshot

SWITCH = "FULLTILT_ISA"
OFF = "none"


def wanted_instruction_set(snapshot: Snapshot) -> str:
    return snapshot.env.get(SWITCH, "").strip().lower()


def instruction_set_in_use(snapshot: Snapshot) -> str | None:
    usable = snapshot.cpu_kernels.instruction_sets if snapshot.cpu_kernels else []
    return next((name for name in usable if wanted_instruction_set(snapshot) in ("", name)), None)
