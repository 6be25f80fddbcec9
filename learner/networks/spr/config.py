"""The settings that choose among the parts. The defaults are the published method."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from volery.common.settings import Count, NonNegative, PositiveCount, Settings

Width = Annotated[PositiveCount, Field(le=16_384)]


class SPRVariantConfig(Settings):
    time_offset: Annotated[Count, Field(le=100)] = 0
    """Compare each latent with the observation this many steps after its own."""
    transition: Literal["conv", "gru"] = "conv"
    """The model that predicts the next latent. gru needs latent_size."""
    transition_blocks: Annotated[Count, Field(le=32)] = 0
    """Residual blocks between the conv model's two layers."""
    transition_norm: Literal["batch", "group", "none"] = "batch"
    """Normalisation inside the conv model."""
    transition_residual: bool = False
    """Add the conv model's input to its output."""
    latent_size: Width | None = None
    """Project the encoder's features to a flat latent of this size."""
    rescale: Literal["min-max", "layer-norm", "none"] = "min-max"
    """Applied to every latent, encoded or predicted."""
    projection: Literal["q-first", "q-output", "mlp", "bilinear", "none"] = "q-first"
    """What the global loss compares: the Q head's first layer or its output, or a projection of its own."""
    local_weight: NonNegative = 0.0
    """The weight of a second loss, which compares the latents place by place."""
    local_projection: Literal["mlp", "bilinear", "none"] = "mlp"
    """What the local loss compares."""
    projection_size: Width = 256
    """Of an mlp projection's output."""
    predictor: Literal["linear", "mlp", "none"] = "linear"
    """Follows the projection of a predicted latent, and not that of its target."""
    target_encoder: Literal["shared", "momentum", "separate"] = "shared"
    """Targets come from the online networks, a slow copy of them, or a second encoder that the loss trains."""
    target_tau: Annotated[float, Field(gt=0, le=1)] = 0.01
    """The share of the way that the momentum copy moves at each update."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """After each of the encoder's ReLUs, while learning. The paper has 0.5 when it does not augment."""
    predicted_q_weight: NonNegative = 0.0
    """The weight of the Q-loss on predicted latents."""

    def changed(self, *names: str) -> str | None:
        """The first of these settings that is not at its default."""
        return next(
            (name for name in names if getattr(self, name) != SPRVariantConfig.model_fields[name].default), None
        )

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        conv_only = "transition_blocks", "transition_norm", "transition_residual"
        if self.transition == "gru" and not self.latent_size:
            raise ValueError("a gru transition needs a flat latent: set algo.latent_size, such as to 256")
        if self.transition == "gru" and (name := self.changed(*conv_only)):
            raise ValueError(f"algo.{name} belongs to the conv transition, but algo.transition is gru")
        if self.latent_size and self.local_weight:
            raise ValueError("the local loss compares places, which a flat latent (algo.latent_size) does not have")
        if not self.local_weight and self.changed("local_projection"):
            raise ValueError("algo.local_projection does nothing while algo.local_weight is 0")
        has_mlp = self.projection == "mlp" or (self.local_weight and self.local_projection == "mlp")
        if not has_mlp and self.changed("projection_size"):
            raise ValueError("algo.projection_size does nothing without an mlp projection")
        if self.target_encoder != "momentum" and self.changed("target_tau"):
            raise ValueError("algo.target_tau does nothing unless algo.target_encoder is momentum")
        return self
