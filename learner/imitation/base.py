"""The base class of imitation algorithms."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, get_args

from volery.common.errors import UserError
from volery.common.metrics import Metric
from volery.common.settings import Settings
from volery.common.spec import Spec
from volery.learner.algorithm_config import AlgorithmConfig
from volery.learner.algorithms import combine_configs, find_algorithm
from volery.learner.algorithms.base import Algorithm, Requirements
from volery.learner.backend.backend import Backend
from volery.learner.batch import Batch, UpdateStep
from volery.learner.networks.policy import Policy


class ImitationAlgorithm(Algorithm):
    """An algorithm that runs another one, its *learner*, on a different reward.

    Its settings are those of its `ImitationConfig`, which names the learner, combined with that learner's.
    """

    ImitationConfig: ClassVar[type[Settings]]
    demonstrations: ClassVar[Literal["mixed", "paired"]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if hasattr(cls, "ImitationConfig"):
            cls.Config = cls.config_for({})

    @classmethod
    def config_for(cls, given: Mapping[str, Any]) -> type[AlgorithmConfig]:
        learner = str(given.get("learner", cls.ImitationConfig.model_fields["learner"].default)).lower()
        if learner not in cls.learners():
            raise UserError(f"algo.learner is {learner}, but must be {' or '.join(cls.learners())}.")
        return combine_configs(cls.ImitationConfig, find_algorithm(learner).Config)

    @classmethod
    def learners(cls) -> tuple[str, ...]:
        return get_args(cls.ImitationConfig.model_fields["learner"].annotation)

    @classmethod
    def metrics_for(cls, config: Any) -> tuple[Metric, ...]:
        return *find_algorithm(config.learner).metrics, *cls.metrics

    @classmethod
    def needs(cls, config: Any, spec: Spec) -> Requirements:
        """Returns the learner's requirements, and asks the shards to replace the environment's rewards with 0."""
        needs = find_algorithm(config.learner).needs(config, spec)
        return replace(needs, window=replace(needs.window, reward=0.0), demonstrations=cls.demonstrations)

    @staticmethod
    def make_policy(config: Any, spec: Spec) -> Policy:
        return find_algorithm(config.learner).make_policy(config, spec)

    def __init__(self, config: Any, spec: Spec, backend: Backend) -> None:
        super().__init__(config, spec, backend)
        self.config = config
        self.learner = find_algorithm(config.learner)(config, spec, backend)

    @property
    def policy(self) -> Policy:  # type: ignore[override]
        return self.learner.policy

    def augmented(self, batch: Batch) -> Batch:
        return self.learner.augmented(batch)

    def plan(self, updates: int) -> Iterator[UpdateStep]:
        return self.learner.plan(updates)
