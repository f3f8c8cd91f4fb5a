"""One step, and `Trainer`, `fit` and `sweep` over it."""

from decentjax.training._fit import FitResult, fit
from decentjax.training._gradients import accumulate_gradients
from decentjax.training._hooks import StopTraining
from decentjax.training._loss import Loss
from decentjax.training._sweep import sweep
from decentjax.training._trainer import Trainer
