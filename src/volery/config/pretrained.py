"""The settings that a run takes from the one that `init_from` names, so that it starts by acting alike."""

from dataclasses import dataclass

from volery.common.spec import Spec
from volery.config.keys import Flat
from volery.learner.algorithm_config import AlgorithmConfig


@dataclass(frozen=True)
class Pretrained:
    algorithm: str
    algo: AlgorithmConfig
    spec: Spec
    observation: Flat
    """Its `OBSERVATION_SETTINGS`, as far as they are known."""
    has_checkpoint: bool

    def brings_critics(self, algorithm: str, learner: str | None) -> bool:
        return self.has_checkpoint and (algorithm, learner) == (self.algorithm, getattr(self.algo, "learner", None))

    def algo_settings(self, kind: type[AlgorithmConfig], with_critics: bool) -> Flat:
        """Those of its settings that `kind` has too, and the defaults that suit a policy that is trained already."""
        stored = self.algo.model_dump(mode="json")
        names = self.algo.network_settings(with_critics) & kind.network_settings(with_critics) & stored.keys()
        values = {name: stored[name] for name in sorted(names) if not kind.model_fields[name].exclude}
        if values.get("encoder") == "auto" and self.algo.usual_encoder != kind.usual_encoder and self.spec.images:
            name, shape = next(iter(self.algo.augmentation(self.spec).shapes.items()))
            values["encoder"] = self.algo.encoder_name(self.spec, name, shape)
        values |= kind.defaults_when_pretrained(with_critics)
        return {f"algo.{name}": value for name, value in values.items()}
