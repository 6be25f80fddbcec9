"""The settings that choose among SPR's variants."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from volery.common.settings import Count, NonNegative, PositiveCount, Settings

Width = Annotated[PositiveCount, Field(le=16_384)]


class SPRVariantConfig(Settings):
    """The settings that choose SPR's parts. The defaults are the published method."""

    time_offset: Annotated[Count, Field(le=100)] = 0
    """Compare each latent with the target from this many steps after its own."""
    transition: Literal["conv", "gru"] = "conv"
    """The transition model, which predicts the next latent. gru needs latent_size."""
    transition_blocks: Annotated[Count, Field(le=32)] = 0
    """Residual blocks between the two layers of the conv transition model."""
    transition_norm: Literal["batch", "group", "none"] = "batch"
    """The normalisation inside the conv transition model."""
    transition_residual: bool = False
    """Add the conv transition model's input to its output."""
    latent_size: Width | None = None
    """Project the encoder's features to a flat latent of this size. By default, the latent is the image's feature
    map."""
    rescale: Literal["min-max", "layer-norm", "none"] = "min-max"
    """How every latent is rescaled, whether encoded or predicted."""
    projection: Literal["q-first", "q-output", "mlp", "bilinear", "none"] = "q-first"
    """The projection applied to latents before the global prediction loss. q-first and q-output reuse the Q head's
    first layer and its output; mlp and bilinear have their own weights."""
    local_weight: NonNegative = 0.0
    """The weight of the local prediction loss, which compares latents at each spatial position. 0 turns it off."""
    local_projection: Literal["mlp", "bilinear", "none"] = "mlp"
    """The projection applied to latents before the local prediction loss."""
    projection_size: Width = 256
    """The output size of an mlp projection."""
    predictor: Literal["linear", "mlp", "none"] = "linear"
    """The prediction head, which follows the projection of a predicted latent but not that of its target."""
    target_encoder: Literal["shared", "momentum", "separate"] = "shared"
    """The encoder that computes target latents: the online one (shared), a moving average of it (momentum), or a second
    one that the loss trains (separate)."""
    target_tau: Annotated[float, Field(gt=0, le=1)] = 0.01
    """The Polyak coefficient of the momentum target encoder: the fraction of the way that it moves at each update."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The dropout rate after each of the encoder's ReLUs, in training. The paper uses 0.5 without augmentation."""
    predicted_q_weight: NonNegative = 0.0
    """The weight of an extra Q-learning loss on predicted latents. 0 turns it off."""

    def first_changed(self, *names: str) -> str | None:
        """Returns the first of these settings that is not at its default, if any."""
        return next(
            (name for name in names if getattr(self, name) != SPRVariantConfig.model_fields[name].default), None
        )

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        conv_only = "transition_blocks", "transition_norm", "transition_residual"
        if self.transition == "gru" and not self.latent_size:
            raise ValueError("a gru transition needs a flat latent: set algo.latent_size, such as to 256")
        if self.transition == "gru" and (name := self.first_changed(*conv_only)):
            raise ValueError(f"algo.{name} belongs to the conv transition, but algo.transition is gru")
        if self.latent_size and self.local_weight:
            raise ValueError(
                "the local loss compares places in a feature map, which a flat latent (algo.latent_size) does not have"
            )
        if not self.local_weight and self.first_changed("local_projection"):
            raise ValueError("algo.local_projection does nothing while algo.local_weight is 0")
        has_mlp = self.projection == "mlp" or (self.local_weight and self.local_projection == "mlp")
        if not has_mlp and self.first_changed("projection_size"):
            raise ValueError("algo.projection_size does nothing without an mlp projection")
        if self.target_encoder != "momentum" and self.first_changed("target_tau"):
            raise ValueError("algo.target_tau does nothing unless algo.target_encoder is momentum")
        return self
