"""The projections and predictors that latents pass through before SPR's loss compares them."""

from collections.abc import Callable

from torch import Tensor, nn

from volery.learner.networks.layers import HiddenLinear, LayerNorm
from volery.learner.networks.q import QHead
from volery.learner.networks.spr.config import SPRVariantConfig


def _mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        HiddenLinear(inputs, 2 * outputs), LayerNorm(2 * outputs), nn.ReLU(), HiddenLinear(2 * outputs, outputs)
    )


class Projection(nn.Module):
    """The base class of projections, and itself the identity.

    The Q head is passed as an argument, so that it belongs to one module however many read it.
    """

    def __init__(self, inputs: int, head: QHead, size: int) -> None:
        super().__init__()
        self.size = inputs

    def forward(self, x: Tensor, head: QHead) -> Tensor:
        return x

    def forward_target(self, x: Tensor, head: QHead) -> Tensor:
        return self.forward(x, head)


class QFirstLayerProjection(Projection):
    """Projects with the Q head's first layer, using its mean weights and no activation."""

    def __init__(self, inputs: int, head: QHead, size: int) -> None:
        super().__init__(head.first_width, head, size)

    def forward(self, x: Tensor, head: QHead) -> Tensor:
        output: Tensor = head.hidden[0](x, None)
        return output


class QOutputProjection(Projection):
    """Projects with the whole Q head, using its mean weights."""

    def __init__(self, inputs: int, head: QHead, size: int) -> None:
        super().__init__(head.outputs, head, size)

    def forward(self, x: Tensor, head: QHead) -> Tensor:
        return head.forward(x, None).flatten(1)


class MLPProjection(Projection):
    """Projects with a two-layer MLP of its own."""

    def __init__(self, inputs: int, head: QHead, size: int) -> None:
        super().__init__(size, head, size)
        self.layers = _mlp(inputs, size)

    def forward(self, x: Tensor, head: QHead) -> Tensor:
        output: Tensor = self.layers(x)
        return output


class BilinearProjection(Projection):
    """Maps only the prediction, so that the similarity is that of W x and y."""

    def __init__(self, inputs: int, head: QHead, size: int) -> None:
        super().__init__(inputs, head, size)
        self.layer = HiddenLinear(inputs, inputs)

    def forward(self, x: Tensor, head: QHead) -> Tensor:
        return self.layer.forward(x)

    def forward_target(self, x: Tensor, head: QHead) -> Tensor:
        return x


_PROJECTIONS = {
    "q-first": QFirstLayerProjection,
    "q-output": QOutputProjection,
    "mlp": MLPProjection,
    "bilinear": BilinearProjection,
    "none": Projection,
}
_PREDICTORS: dict[str, Callable[[int, int], nn.Module]] = {"linear": HiddenLinear, "mlp": _mlp, "none": nn.Identity}


class PredictionHead(nn.Module):
    """The projection and predictor of one prediction loss.

    It maps flattened latents, [N, size], with `inputs` values at each position, to [N, positions, features].
    """

    def __init__(self, weight: float, inputs: int, projection: str, head: QHead, variants: SPRVariantConfig) -> None:
        super().__init__()
        self.weight = weight
        self._inputs = inputs
        self.projection = _PROJECTIONS[projection](inputs, head, variants.projection_size)
        self.predictor = _PREDICTORS[variants.predictor](self.projection.size, self.projection.size)

    def forward(self, latents: Tensor, head: QHead) -> Tensor:
        predicted: Tensor = self.predictor(self.projection(latents.reshape(-1, self._inputs), head))
        return predicted.view(len(latents), -1, self.projection.size)

    def forward_target(self, latents: Tensor, head: QHead) -> Tensor:
        projected = self.projection.forward_target(latents.reshape(-1, self._inputs), head)
        return projected.view(len(latents), -1, self.projection.size)
