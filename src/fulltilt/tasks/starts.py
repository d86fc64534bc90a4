"""What training starts from: random weights, a pretrained backbone, or an earlier run."""

import logging
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from fulltilt.data.cells import listed
from fulltilt.data.samples import Samples
from fulltilt.data.seen import read_seen
from fulltilt.data.terms import Array, format_shape
from fulltilt.errors import InputError
from fulltilt.kinds.encoding import Encoding, Squares
from fulltilt.kinds.image.learning import can_mirror
from fulltilt.kinds.image.resnet import load_pretrained
from fulltilt.kinds.learning import learning_for, spread_sample
from fulltilt.kinds.recipe import FixedWork, Recipe
from fulltilt.kinds.table.ensemble import TableEnsemble
from fulltilt.tasks.architecture import (
    Architecture,
    build_model,
    parse_architecture,
    stored_architecture,
    trial_output,
    trusted,
)
from fulltilt.tasks.loading import load_trained
from fulltilt.tasks.options import Options
from fulltilt.tasks.pretrained.backbones import RESNET18, TIMM_PREFIX, backbone_named, load_backbone
from fulltilt.tasks.pretrained.fine_tuning import FEWEST_SAMPLES_FOR_THE_BODY, plan_fine_tuning
from fulltilt.tasks.pretrained.head import fit_head
from fulltilt.tasks.stored_run import StoppedRun
from fulltilt.tasks.task import Task
from fulltilt.training.runs.folder import RunFolder

logger = logging.getLogger(__name__)

_VALUES_TO_CALIBRATE = 1_000_000


class Start:
    """From random weights. Making one refuses what is wrong with the options, before any data is read."""

    is_pretrained = False
    squares: Squares | None = None  # that pictures must become
    earlier: Encoding | None = None  # that the data must have
    seen: Array | None = None  # the hashes of what the starting weights were trained on

    def __init__(self, options: Options, stopped: StoppedRun | None) -> None:
        self.options, self.stopped = options, stopped
        name = options.model or (stopped and stopped.network)
        self._architecture = parse_architecture(name) if name else None

    @staticmethod
    def of(options: Options) -> "Start":
        stopped = StoppedRun.of(options)
        if options.from_ is not None:
            return EarlierRun(options, stopped, options.from_)
        if options.pretrained or options.weights:
            return (FirstFineTuning if stopped and stopped.recipe_version == 1 else Pretrained)(options, stopped)
        return Start(options, stopped)

    def architecture(self, encoding: Encoding, source: str) -> Architecture:
        return self._architecture or next(iter(learning_for(encoding.kind).networks))

    def task(self, encoding: Encoding, train: Samples) -> Task:
        return Task.learn(encoding, train)

    def prepare(self, model: nn.Module, task: Task, train: Samples, device: torch.device) -> Recipe:
        """Gives the model its starting weights, and returns how to train them."""
        if isinstance(model, TableEnsemble):
            model.calibrate(task.prepare(train.take(spread_sample(train, _VALUES_TO_CALIBRATE))))
        return task.learning.recipe(model, train, balance=self.options.balance)


class Pretrained(Start):
    is_pretrained = True

    def __init__(self, options: Options, stopped: StoppedRun | None) -> None:
        name = options.model or RESNET18.name
        if name != RESNET18.name and not name.startswith(TIMM_PREFIX):
            raise InputError(
                f"--pretrained has no weights for --model {name}. Choose resnet18 or timm:NAME, or drop it."
            )
        super().__init__(options, stopped)
        self._backbone = backbone = backbone_named(name)
        frozen = FEWEST_SAMPLES_FOR_THE_BODY, backbone.test_size or backbone.size
        usual = Squares(backbone.smallest_size, backbone.size, for_few=frozen)
        self.squares = Squares(options.size, options.size) if options.size else usual
        if options.weights and options.weights.with_name("run.json").is_file():
            logger.warning(
                f"{options.weights} belongs to a run, and --weights drops its head and its preprocessing. "
                f"To keep them, give --from {options.weights.parent}."
            )

    def architecture(self, encoding: Encoding, source: str) -> Architecture:
        if encoding.kind != "image":
            raise InputError(f"--pretrained is for images, but {source} is {encoding.kind} data. Drop it.")
        return self._backbone.name

    def task(self, encoding: Encoding, train: Samples) -> Task:
        return replace(Task.learn(encoding, train), mean=self._backbone.mean, std=self._backbone.std)

    def prepare(self, model: nn.Module, task: Task, train: Samples, device: torch.device) -> Recipe:
        load_backbone(self._backbone.name, model, self.options.weights)
        if self.options.weights:
            logger.info(f"Weights: {self.options.weights}, without its last layer")
        targets = torch.from_numpy(task.objective.targets_of(train))
        loss = task.objective.loss(train if self.options.balance else None)
        mirror, seed = can_mirror(train, task.labels), self.options.seed
        fit_head(
            model, lambda rows: task.prepare(train.take(rows)), targets, loss, mirror=mirror, seed=seed, device=device
        )
        return plan_fine_tuning(model, len(train), task.input_shape)


class FirstFineTuning(Pretrained):
    """As --pretrained was in the first version of the recipes, for the stopped runs that began with it."""

    def __init__(self, options: Options, stopped: StoppedRun | None) -> None:
        super().__init__(options, stopped)
        self.squares = Squares(160, 160, crop=False)

    def task(self, encoding: Encoding, train: Samples) -> Task:
        return Task.learn(encoding, train)

    def prepare(self, model: nn.Module, task: Task, train: Samples, device: torch.device) -> Recipe:
        load_pretrained(model, self.options.weights)
        return FixedWork(1e-3, 1.2e8, 2, 12, last_layer_speedup=30).for_data(task.input_shape, len(train))


class EarlierRun(Start):
    """With that run's network, weights and preprocessing."""

    def __init__(self, options: Options, stopped: StoppedRun | None, run: Path) -> None:
        super().__init__(options, stopped)
        self._run, self._earlier = run, load_trained(run, trust_code=options.trust_code)
        folder = RunFolder.open(run)
        self._architecture = trusted(stored_architecture(folder), trust_code=options.trust_code)
        self.is_pretrained = bool(folder.settings.get("pretrained"))
        self.earlier, self.seen = self._earlier.task.encoding, read_seen(run)

    def task(self, encoding: Encoding, train: Samples) -> Task:
        earlier = self._earlier.task
        if (encoding.kind, encoding.input_shape) != (earlier.kind, earlier.input_shape):
            raise InputError(
                f"--from {self._run} takes {earlier.encoding.describe()} ({earlier.kind} data), but "
                f"{train.source} has {format_shape(encoding.input_shape)} {encoding.kind} data. "
                "Give a run of the same kind, or drop --from."
            )
        task = replace(Task.learn(encoding, train), mean=earlier.mean, std=earlier.std)
        is_regression = task.objective.name == earlier.objective.name == "regression"
        return replace(task, objective=earlier.objective) if is_regression else task  # the head's own scale

    def prepare(self, model: nn.Module, task: Task, train: Samples, device: torch.device) -> Recipe:
        earlier = self._earlier.task.objective
        is_alike = earlier.name == task.objective.name
        places = [place if is_alike else None for place in earlier.places_of(task.labels)]
        if places == list(range(len(earlier.labels))):
            model.load_state_dict(self._earlier.model.state_dict())
        else:
            self._take_weights(model, task, places, task.prepare(train.take(slice(2))))
        kept = [label for label, place in zip(task.labels, places, strict=True) if place is not None]
        head = f"its head is kept for {listed(kept)}" if kept else "none of its head is kept"
        new = listed(label for label in task.labels if label not in kept)
        dropped = listed(label for place, label in enumerate(earlier.labels) if place not in places)
        logger.info(
            f"From:   {self._run}; {head}" + f"; new: {new}" * bool(new) + f"; dropped: {dropped}" * bool(dropped)
        )
        if self.is_pretrained:
            return plan_fine_tuning(model, len(train), task.input_shape).with_a_new_head(len(train))
        return task.learning.recipe(model, train, balance=self.options.balance).gentler()

    def _take_weights(self, model: nn.Module, task: Task, places: list[int | None], example: Tensor) -> None:
        """The head is whatever grows with the number of outputs, in any network."""
        assert self._architecture is not None
        larger = build_model(self._architecture, task, len(places) + 1)
        trial_output(larger, example.to(next(larger.parameters())))  # which gives lazy layers their sizes
        state, earlier = model.state_dict(), self._earlier.model.state_dict()
        head = {
            name: [axis for axis, size in enumerate(grown.shape) if size != state[name].shape[axis]]
            for name, grown in larger.state_dict().items()
            if isinstance(grown, Tensor) and grown.shape != state[name].shape
        }
        has_rows = all(len(axes) == 1 and state[name].shape[axes[0]] == len(places) for name, axes in head.items())
        if not (head and has_rows):
            raise InputError(
                f"The model of {self._run} has no layer with a row for each of num_classes, so its head cannot be kept "
                "for other labels. Give data with the same labels, or drop --from."
            )
        for name, (axis,) in head.items():
            for place, earlier_place in enumerate(places):
                if earlier_place is not None:
                    state[name].select(axis, place).copy_(earlier[name].select(axis, earlier_place))
        model.load_state_dict(earlier | {name: state[name] for name in head})
