"""The classes with which users write their own algorithm or network."""

from volery.common.agent import Explore as Explore
from volery.common.settings import Settings as Settings
from volery.common.spec import Spec as Spec
from volery.learner.algorithm_config import AlgorithmConfig as AlgorithmConfig
from volery.learner.algorithms.base import Algorithm as Algorithm
from volery.learner.backend.backend import Backend as Backend
from volery.learner.batch import Batch as Batch
from volery.learner.batch import Update as Update
from volery.learner.networks.actions import ActionIndex as ActionIndex
from volery.learner.networks.actions import ActionScale as ActionScale
from volery.learner.networks.encoders import Encoder as Encoder
from volery.learner.networks.policy import Policy as Policy
from volery.learner.networks.scaling import RewardScale as RewardScale
