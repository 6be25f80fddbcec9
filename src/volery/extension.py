"""The names with which users write their own algorithm, network or environment."""

from volery.common.agent import Explore as Explore
from volery.common.metrics import Metric as Metric
from volery.common.pictures import find_pictures as find_pictures
from volery.common.pictures import picture_size as picture_size
from volery.common.pictures import read_picture as read_picture
from volery.common.settings import Count as Count
from volery.common.settings import Settings as Settings
from volery.common.settings import with_defaults as with_defaults
from volery.common.settings import without_settings as without_settings
from volery.common.spec import Spec as Spec
from volery.learner.algorithm_config import AlgorithmConfig as AlgorithmConfig
from volery.learner.algorithms.base import Algorithm as Algorithm
from volery.learner.algorithms.base import Requirements as Requirements
from volery.learner.backend.backend import Backend as Backend
from volery.learner.batch import Batch as Batch
from volery.learner.batch import Update as Update
from volery.learner.networks.actions import ActionIndex as ActionIndex
from volery.learner.networks.actions import ActionScale as ActionScale
from volery.learner.networks.actions import UnsupportedSpace as UnsupportedSpace
from volery.learner.networks.encoders import Encoder as Encoder
from volery.learner.networks.policy import Policy as Policy
from volery.learner.networks.scaling import RewardScale as RewardScale
