"""What a model's outputs mean: a class, a number or tags."""

from fulltilt.data.hints import TaskName
from fulltilt.targets.base import Objective
from fulltilt.targets.classification import Classification
from fulltilt.targets.multi_label import MultiLabel
from fulltilt.targets.regression import Regression

OBJECTIVES: dict[TaskName, type[Objective]] = {each.name: each for each in (Classification, Regression, MultiLabel)}
