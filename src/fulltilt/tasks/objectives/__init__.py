"""What a model's outputs mean: a class, a number or tags."""

from fulltilt.data.samples import TaskName
from fulltilt.tasks.objectives.base import Objective
from fulltilt.tasks.objectives.classification import Classification
from fulltilt.tasks.objectives.multi_label import MultiLabel
from fulltilt.tasks.objectives.regression import Regression

OBJECTIVES: dict[TaskName, type[Objective]] = {each.name: each for each in (Classification, Regression, MultiLabel)}
