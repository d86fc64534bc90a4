"""Calls `ask(tell, ...)` of a script beside it. What that tells goes to a file at once, apart from any printing."""

# ruff: noqa: E402, PTH100, PTH118, PTH120, PTH123
import os
import sys

HERE = os.path.dirname(os.path.abspath(__file__))
# Before any other import: a user's random.py or torch.py must not be taken for the real one.
UNWANTED = [HERE, os.curdir] if os.environ.get("PYTHONPATH") else [HERE]
sys.path[:] = [each for each in sys.path if os.path.realpath(each) not in map(os.path.realpath, UNWANTED)]

import faulthandler
import json
import runpy

PLACES_WRITTEN_TO = (
    "HOME USERPROFILE TMPDIR TEMP TMP XDG_CACHE_HOME CUDA_CACHE_PATH CUPY_CACHE_DIR POCL_CACHE_DIR KERAS_HOME "
    "JAX_COMPILATION_CACHE_DIR MIOPEN_USER_DB_PATH MIOPEN_CUSTOM_CACHE_DIR TORCHINDUCTOR_CACHE_DIR"
)


def keep_crashes_quiet() -> None:
    if sys.platform == "win32":
        import ctypes

        ctypes.windll.kernel32.SetErrorMode(0x8003)  # no message boxes
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def main(answers_path: str, seconds: str, script: str, *arguments: str) -> None:
    faulthandler.dump_traceback_later(float(seconds) + 10, exit=True)  # in case doctor itself is killed
    keep_crashes_quiet()
    os.environ.update(dict.fromkeys(PLACES_WRITTEN_TO.split(), os.path.dirname(answers_path)))
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    del sys.argv[1:]

    def tell(**facts: object) -> None:
        with open(answers_path, "a") as answers:
            answers.write(json.dumps(facts, default=str) + "\n")

    runpy.run_path(os.path.join(HERE, script + ".py"))["ask"](tell, *arguments)
    tell(done=True)
    os._exit(0)  # a framework's threads and exit handlers may hang


if __name__ == "__main__":
    main(*sys.argv[1:])
