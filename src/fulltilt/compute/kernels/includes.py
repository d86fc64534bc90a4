"""What an `#include` names: a file of the user's, or a header of the system."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from fulltilt.compute.kernels.program import Prototype, Source

INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?P<bracket>[<"])(?P<name>[^>"\n]+)[>"]', re.MULTILINE)
_PLAIN_NAME = re.compile(r"\w[\w+-]*(?:/[\w+-]+)*(?:\.\w+)?")
# A name in quotes is the user's own file, and must exist, unless it is one of these.
_OF_THE_SYSTEM = re.compile(
    r"(cuda|cublas|cufft|curand|cusparse|device_|vector_|math_|helper_(cuda|functions|timer)|cooperative_groups).*"
    r"|(std\w+|math|float|limits|string|time|assert|unistd|mma|mex|matrix|tmwtypes|gpu/mxGPUArray)\.h"
    r"|(thrust|cub|sys|opencv2)/.*|\w+"
)
# Of those, these names are as likely to be the user's own, as cuda_utils.h is.
_MAY_BE_OWN = re.compile(
    r"(?!cuda(/|\.h|_(runtime|device_runtime|profiler|gl_|pipeline|fp\d|bf16))"
    r"|device_(launch_parameters|(atomic_)?functions)\.h|vector_(types|functions)\.h|math_(constants|functions)\.h)"
    r"(cuda|device_|vector_|math_|matrix).*"
)


def system_headers(source: Source, prototype: Prototype) -> set[str]:
    texts = [source.text, *(text for _, text in prototype.headers)]
    included = (found for text in texts for found in INCLUDE.findall(text) if _PLAIN_NAME.fullmatch(found[1]))
    return {name for bracket, name in included if bracket == "<" or _OF_THE_SYSTEM.fullmatch(name)}


def about_missing_headers(source: Source, headers: Mapping[str, str]) -> str:
    """A line to add to an error, if a header that is neither C's nor CUDA's was left out. It may be the cause."""
    missing = {
        name: None
        for includer, text in [(None, source.text), *headers.items()]
        for _, name in INCLUDE.findall(text)
        if (_MAY_BE_OWN.fullmatch(name) or not _OF_THE_SYSTEM.fullmatch(name))
        and not own_header(name, includer, source, headers)
    }
    if not missing:
        return ""
    return (
        f"\nThese headers were not found, so what they declare is unknown: {', '.join(missing)}. "
        f"If the kernel needs one, copy it to {source.folder or Path.cwd()}."
    )


def own_header(name: str, includer: str | None, source: Source, paths: Iterable[str]) -> str | None:
    """Which of `paths` the name means in the header `includer`, or in the source itself."""
    by_place = {Path(path).resolve(): path for path in paths}
    folders = [*([Path(includer).parent] if includer else []), source.folder or Path()]
    return next(filter(None, (by_place.get((folder / name).resolve()) for folder in folders)), None)
