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
from fulltilt.kinds.image.learning import shifts_for
from fulltilt.kinds.learning import learning_for, spread_sample
from fulltilt.kinds.networks import FixedBody, FromData
from fulltilt.kinds.recipe import Recipe
from fulltilt.launchers import launched
from fulltilt.tasks.architecture import (
    Architecture,
    Named,
    build_model,
    parse_architecture,
    stored_architecture,
    trial_output,
    trusted,
)
from fulltilt.tasks.loading import load_trained
from fulltilt.tasks.options import Options
from fulltilt.tasks.pretrained.backbones import RESNET18, TIMM_PREFIX, backbone_named, load_backbone
from fulltilt.tasks.pretrained.fine_tuning import FEWEST_SAMPLES_FOR_THE_BODY, freeze, plan_fine_tuning
from fulltilt.tasks.pretrained.head import fit_head
from fulltilt.tasks.ridge import fit_ridge
from fulltilt.tasks.stored_run import StoppedRun
from fulltilt.tasks.task import Task
from fulltilt.training.runs.folder import RunFolder

logger = logging.getLogger(__name__)

_VALUES_TO_START_FROM = 2_000_000


class Start:
    """From random weights. Making one refuses what is wrong with the options, before any data is read.

    A run that is resumed keeps its own network, preprocessing and recipe, however it started.
    """

    is_pretrained = False
    squares: Squares | None = None  # that pictures must become
    earlier: Encoding | None = None  # that the data must have
    seen: Array | None = None  # the hashes of what the starting weights were trained on
    whole: Samples | None = None  # that the training samples are a fold of

    def __init__(self, options: Options, stopped: StoppedRun | None) -> None:
        self.options, self.stopped = options, stopped
        self._chosen = parse_architecture(options.model) if options.model else None
        if stopped:
            self.earlier, self.is_pretrained = stopped.task.encoding, self.is_pretrained or stopped.is_pretrained
            if options.size and options.size != max(self.earlier.input_shape[1:], default=0):
                raise self._started_otherwise(f"it takes {self.earlier.describe()}, and --size is {options.size}")

    @staticmethod
    def of(options: Options, whole: Samples | None = None) -> "Start":
        """A fold takes the network that suits the `whole` of the samples, since its score stands for that one."""
        stopped, start = StoppedRun.of(options), Pretrained if options.pretrained or options.weights else Start
        made = EarlierRun(options, stopped, options.from_) if options.from_ else start(options, stopped)
        made.whole = whole
        return made

    def architecture(self, encoding: Encoding, train: Samples) -> Architecture:
        chosen, stored, learning = self._chosen, self.stopped and self.stopped.network, learning_for(encoding.kind)
        if stored and chosen in (None, Named(stored.name)):
            return stored
        takes_steps = self.options.takes_steps or bool(self.options.workers != 1 and launched())
        chosen = chosen or Named(learning.usual_network(self.whole or train, takes_steps=takes_steps))
        if isinstance(chosen, Named) and not chosen.settings:
            return Named(chosen.name, learning.settings(chosen.name, encoding, train))
        return chosen

    def task(self, encoding: Encoding, train: Samples) -> Task:
        if not self.stopped:
            return self._new_task(encoding, train)
        stored = self.stopped.task
        labels = Task.learn(encoding, train).labels
        if (encoding.kind, encoding.input_shape, labels) != (stored.kind, stored.input_shape, stored.labels):
            raise self._started_otherwise(f"it takes {stored.encoding.describe()}, with {listed(stored.labels)}")
        return replace(stored, encoding=encoding)

    def prepare(self, model: nn.Module, task: Task, train: Samples, device: torch.device) -> Recipe:
        """Gives the model its starting weights, and returns how to train them."""
        recipe = self._initialise(model, task, train, device)
        recipe = self.stopped.recipe(recipe) if self.stopped else recipe
        if self.is_pretrained:
            freeze(model, recipe)
        elif isinstance(model, FixedBody):
            fit_ridge(model, task, train, task.objective.loss(train if self.options.balance else None))
        return recipe

    def _new_task(self, encoding: Encoding, train: Samples) -> Task:
        return Task.learn(encoding, train)

    def _initialise(self, model: nn.Module, task: Task, train: Samples, device: torch.device) -> Recipe:
        if isinstance(model, FromData):
            with torch.no_grad():
                model.start_from(task.prepare(train.take(spread_sample(train, _VALUES_TO_START_FROM))))
        return task.learning.recipe(model, task.encoding, train, balance=self.options.balance)

    def _started_otherwise(self, difference: str) -> InputError:
        assert self.stopped is not None
        return InputError(
            f"{self.stopped.path} cannot be resumed, as it was started with other data or settings: {difference}. "
            "Give the same ones, or start a new run in another folder."
        )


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

    def architecture(self, encoding: Encoding, train: Samples) -> Architecture:
        if encoding.kind != "image":
            raise InputError(f"--pretrained is for images, but {train.source} is {encoding.kind} data. Drop it.")
        return Named(self._backbone.name)

    def _new_task(self, encoding: Encoding, train: Samples) -> Task:
        return replace(Task.learn(encoding, train), mean=self._backbone.mean, std=self._backbone.std)

    def _initialise(self, model: nn.Module, task: Task, train: Samples, device: torch.device) -> Recipe:
        load_backbone(self._backbone.name, model, self.options.weights)
        if self.options.weights:
            logger.info(f"Weights: {self.options.weights}, without its last layer")
        targets = torch.from_numpy(task.objective.targets_of(train))
        loss = task.objective.loss(train if self.options.balance else None)
        fit_head(
            model, lambda rows: task.prepare(train.take(rows)), targets, loss, seed=self.options.seed, device=device
        )
        return _fine_tuning(model, train)


class EarlierRun(Start):
    """With that run's network, weights and preprocessing."""

    def __init__(self, options: Options, stopped: StoppedRun | None, run: Path) -> None:
        super().__init__(options, stopped)
        self._run, self._earlier = run, load_trained(run, trust_code=options.trust_code)
        folder = RunFolder.open(run)
        self._chosen = trusted(stored_architecture(folder), trust_code=options.trust_code)
        self.is_pretrained = bool(folder.settings.get("pretrained"))
        self.earlier, self.seen = self.earlier or self._earlier.task.encoding, read_seen(run)

    def _new_task(self, encoding: Encoding, train: Samples) -> Task:
        earlier = self._earlier.task
        if (encoding.kind, encoding.input_shape) != (earlier.kind, earlier.input_shape):
            raise InputError(
                f"--from {self._run} takes {earlier.encoding.describe()} ({earlier.kind} data), but "
                f"{train.source} has {format_shape(encoding.input_shape)} {encoding.kind} data. "
                "Give a run of the same kind, or drop --from."
            )
        task = replace(Task.learn(encoding, train), mean=earlier.mean, std=earlier.std)
        is_regression = task.objective.name == earlier.objective.name == "regression" and task.labels == earlier.labels
        return replace(task, objective=earlier.objective) if is_regression else task  # the head's own scale

    def _initialise(self, model: nn.Module, task: Task, train: Samples, device: torch.device) -> Recipe:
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
            return _fine_tuning(model, train).with_a_new_head(len(train))
        return task.learning.recipe(model, task.encoding, train, balance=self.options.balance).gentler()

    def _take_weights(self, model: nn.Module, task: Task, places: list[int | None], example: Tensor) -> None:
        """The head is whatever grows with the number of outputs, in any network."""
        assert self._chosen is not None
        larger = build_model(self._chosen, task, len(places) + 1)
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


def _fine_tuning(model: nn.Module, train: Samples) -> Recipe:
    return replace(plan_fine_tuning(model, len(train), train.shape), augmentation=shifts_for(train))
