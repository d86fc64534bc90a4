"""Drops the steps that nothing reads, and joins pointwise passes so that what lies between them is never stored."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from fulltilt.engine.plans.arrays import Array, Buffer
from fulltilt.engine.plans.steps import Call, Pass, Step

# The registers of a longer program would not fit the cache.
MOST_INSTRUCTIONS, MOST_OPERANDS = 96, 20
FEWEST_TO_RECOMPUTE = 16_384  # fewer values are cheaper to keep


@dataclass(eq=False)
class Loop:
    """Passes that run as one program, in the place of the last."""

    passes: list[Pass] = field(default_factory=list)
    unstored: set[Buffer] = field(default_factory=set)
    loads: dict[Buffer, list[Array]] = field(default_factory=dict)  # from memory
    length: int = 0

    def can_take(self, step: Pass) -> bool:
        """For the step that makes one of its inputs."""
        (result,), last = step.results, self.passes[-1]
        return (
            self.length + step.length <= MOST_INSTRUCTIONS
            and len(self.loads) + len(self.passes) - len(self.unstored) + len(step.reads) <= MOST_OPERANDS
            and step.shape == last.shape
            and _moving(step) == _moving(last)
            and all(map(result.target.is_same, self.loads.get(result.target.buffer, ())))
        )

    def put_first(self, step: Pass) -> None:
        self.passes.insert(0, step)
        self.length += step.length
        self.loads.pop(step.writes[0], None)
        for array in step.loads:
            self.loads.setdefault(array.buffer, []).append(array)


def _moving(step: Pass) -> list[int]:
    return [dim for dim in step.order if step.shape[dim] != 1]


def pruned(steps: Sequence[Step], wanted: Iterable[Buffer]) -> list[Step]:
    """Those that lead to a wanted buffer, or that change an input."""
    live, kept = set(wanted), []
    for step in reversed(steps):
        if any(buffer in live or buffer.is_input for buffer in step.writes):
            live.update(step.reads)
            kept.append(step)
    return kept[::-1]


def joined(steps: Sequence[Step], wanted: Collection[Buffer]) -> list[Call | Loop]:
    """A pass moves down into the first step that reads its result, if that is a loop over the same values."""
    writers = Counter(buffer for step in steps for buffer in step.writes)
    last_write = {buffer: at for at, step in enumerate(steps) for buffer in step.writes}
    placed: dict[int, Call | Loop] = {}
    readers: dict[Buffer, set[int]] = defaultdict(set)
    for at in reversed(range(len(steps))):
        step, place = steps[at], at
        if isinstance(step, Call):
            placed[at] = step
        else:
            (buffer,), is_sum = step.writes, step.results[0].is_sum
            can_move = not is_sum and writers[buffer] == 1 and all(last_write.get(each, -1) < at for each in step.reads)
            loop = placed.get(first := min(readers[buffer], default=at))
            if can_move and isinstance(loop, Loop) and buffer in loop.loads and loop.can_take(step):
                place = first
                if len(readers[buffer]) == 1 and buffer not in wanted:
                    loop.unstored.add(buffer)
            else:
                placed[at] = loop = Loop()
            loop.put_first(step)
        for buffer in step.reads:
            readers[buffer].add(place)
    return list(placed.values())[::-1]


def with_recomputation(forward: Sequence[Step], outputs: Collection[Buffer], backward: Sequence[Step]) -> list[Step]:
    """The backward steps, which now compute again each large result that the forward ones would not otherwise store."""
    large = {
        step.writes[0]: step
        for step in forward
        if isinstance(step, Pass) and step.results[0].target.buffer.size >= FEWEST_TO_RECOMPUTE
    }
    if large.keys().isdisjoint(buffer for step in backward for buffer in step.reads):
        return list(backward)
    loops = [each for each in joined(forward, outputs) if isinstance(each, Loop)]
    recipes = {buffer: large[buffer] for loop in loops for buffer in loop.unstored if buffer in large}
    result: list[Step] = []

    def add(step: Step) -> None:
        for buffer in step.reads:
            if buffer in recipes:
                add(recipes.pop(buffer))
        result.append(step)

    for step in backward:
        add(step)
    return result


def needed_from_before(steps: Sequence[Step]) -> list[Buffer]:
    """What these steps read before they have written it."""
    written, needed = set[Buffer](), dict[Buffer, None]()
    for step in steps:
        needed.update(dict.fromkeys(buffer for buffer in step.reads if buffer not in written))
        written.update(step.writes)
    return list(needed)
