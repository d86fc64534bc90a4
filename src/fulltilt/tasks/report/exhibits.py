"""Samples as a page shows them: pictures to see, clips to hear, signals drawn, and a row's cells."""

import base64
import math
from dataclasses import dataclass, field, replace
from io import BytesIO

import numpy as np
import soundfile
from PIL import Image

from fulltilt.data.formats.clips import read_clip
from fulltilt.data.manifest import Files, Values
from fulltilt.data.samples import Samples
from fulltilt.data.terms import Array
from fulltilt.kinds.audio.encoding import AudioEncoding
from fulltilt.targets.plots import as_colours
from fulltilt.tasks.trained_model import TrainedModel

_MOST_SECONDS, _LOWEST_RATE = 15, 8000  # browsers play no lower rate
_MOST_CELLS, _MOST_CHARACTERS = 12, 300
_MOST_CHANNELS, _MOST_POINTS = 6, 400
_PATCHES = 7  # along each side of a heat map
_HEAT = np.array([1.0, 0.15, 0.0])


@dataclass(frozen=True)
class Exhibit:
    picture: str = ""
    sound: str = ""
    lines: list[str] = field(default_factory=list)  # each channel's points, within a square of side 100
    cells: dict[str, str] = field(default_factory=dict)


def embedded(content: bytes, media_type: str = "image/png") -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def exhibits_of(trained: TrainedModel, samples: Samples, rows: list[int]) -> list[Exhibit]:
    encoding, places = trained.task.encoding, list(map(samples.manifest.locate, rows))
    if not rows or encoding.kind == "table":
        return [Exhibit(cells=_cells(inputs, row)) for inputs, row in places if isinstance(inputs, Values)]
    taken = samples.take(np.array(rows))
    if encoding.kind == "signal":
        return [Exhibit(lines=_lines(signal[: min(_MOST_CHANNELS, encoding.known.shape[0])])) for signal in taken]
    if not isinstance(encoding, AudioEncoding):
        return [Exhibit(_picture(colours)) for colours in as_colours(taken)]
    rate = max(_LOWEST_RATE, encoding.sample_rate)
    sounds = (_sound(inputs, row, rate) for inputs, row in places)
    return [
        Exhibit(_picture(as_colours(each[None])[0, ::-1]), sound) for each, sound in zip(taken, sounds, strict=True)
    ]


def heat_map(trained: TrainedModel, samples: Samples, row: int) -> tuple[str, str]:
    """The picture, and one that is red where covering a patch changes the answer most (Zeiler and Fergus, 2014)."""
    picture, objective = samples.take(np.array([row])).astype(np.float32), trained.task.objective
    down, across = (_windows(side) for side in picture.shape[2:])
    masks = (down[:, None, :, None] & across[None, :, None, :]).reshape(-1, 1, *picture.shape[2:])
    covered = np.concatenate([picture, np.where(masks, picture.mean((2, 3), keepdims=True), picture)])
    scores = trained.scores(replace(samples, inputs=covered, rows=np.arange(len(covered))))
    if objective.name == "classification":  # the answer's lead, since its probability may stay close to 1
        others = scores.masked_fill(scores[0] == scores[0].max(), -math.inf).logsumexp(1)
        changes = -((lead := scores[:, scores[0].argmax()] - others)[1:] - lead[0]).nan_to_num().clamp(max=0)
    else:
        changes = (scores[1:] - scores[0]).abs().sum(1)
    heat = np.tensordot(changes.numpy(), masks[:, 0], 1) / masks.sum((0, 1))
    opacity, colours = 0.7 * (heat / (heat.max() or 1))[..., None], as_colours(picture)[0]
    return _picture(colours), _picture((0.15 + 0.7 * colours.mean(2, keepdims=True)) * (1 - opacity) + _HEAT * opacity)


def _windows(side: int) -> Array:
    """Whether each of the patches, which overlap by half, covers each pixel."""
    places = (np.arange(side) + 0.5) * (_PATCHES + 1) / side - np.arange(_PATCHES)[:, None]
    return np.asarray((places >= 0) & (places < 2))


def _picture(colours: Array) -> str:
    Image.fromarray((255 * colours).round().astype(np.uint8)).save(content := BytesIO(), "PNG")
    return embedded(content.getvalue())


def _sound(inputs: Files | Values, row: int, rate: int) -> str:
    if isinstance(file := inputs.content(row), np.ndarray):
        return ""
    soundfile.write(content := BytesIO(), read_clip(file, rate)[: _MOST_SECONDS * rate].clip(-1, 1), rate, format="WAV")
    return embedded(content.getvalue(), "audio/wav")


def _lines(signal: Array) -> list[str]:
    """Each channel has a lane of its own. A long one is drawn by its lows and highs, so that no spike is lost."""
    lines, starts = [], np.arange(0, signal.shape[1], math.ceil(signal.shape[1] / _MOST_POINTS))
    for lane, channel in enumerate(signal.astype(float)):
        heights = 100 * (lane + 0.95 - 0.9 * (channel - channel.min()) / (np.ptp(channel) or 1)) / len(signal)
        ends = zip(starts, np.minimum.reduceat(heights, starts), np.maximum.reduceat(heights, starts), strict=True)
        lines.append(" ".join(f"{100 * x / max(1, starts[-1]):.2f},{y:.1f}" for x, *both in ends for y in both))
    return lines


def _cells(inputs: Values, row: int) -> dict[str, str]:
    shown = inputs.cells[:_MOST_CELLS]
    return {
        each.name: str(each.cells[row].as_py() if each.cells[row].is_valid else "")[:_MOST_CHARACTERS] for each in shown
    }
