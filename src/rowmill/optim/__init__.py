"""Optimizers for tables and dense layers alike. `RowOptimizer` lists the options that all take."""

from rowmill.optim.adagrad import Adagrad
from rowmill.optim.adagradw import AdagradW
from rowmill.optim.adam import Adam
from rowmill.optim.adamw import AdamW
from rowmill.optim.counter_adagrad import CounterAdagrad
from rowmill.optim.cowclip import CowClip
from rowmill.optim.engine.base import RowOptimizer
from rowmill.optim.ftrl import Ftrl
from rowmill.optim.lamb import Lamb
from rowmill.optim.lars import Lars
from rowmill.optim.rowwise_adagrad import RowwiseAdagrad
from rowmill.optim.rowwise_rmsprop import RowwiseRMSprop
from rowmill.optim.sgd import SGD

__all__ = [
    "SGD",
    "Adagrad",
    "AdagradW",
    "Adam",
    "AdamW",
    "CounterAdagrad",
    "CowClip",
    "Ftrl",
    "Lamb",
    "Lars",
    "RowOptimizer",
    "RowwiseAdagrad",
    "RowwiseRMSprop",
]
