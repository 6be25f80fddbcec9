"""The user's own network, named by `algo.network`, which takes the place of the built-in encoders."""

from typing import Any

import torch
from torch import Tensor, nn

from volery.common.errors import UserError, summarize_error
from volery.common.settings import Settings
from volery.common.user_code import import_object
from volery.learner.batch import TensorDict


def network_config(path: str) -> type[Settings] | None:
    config: Any = getattr(_network_class(path), "Config", None)
    if config is not None and not (isinstance(config, type) and issubclass(config, Settings)):
        raise UserError(f"the Config of {path} must be a subclass of volery.Settings.")
    return config


def build_network(path: str, config: Settings, example: TensorDict) -> tuple[nn.Module, int]:
    """Builds the network for inputs like `example`, and returns it with its number of features."""
    shapes, count = {name: tuple(value.shape[1:]) for name, value in example.items()}, len(next(iter(example.values())))
    network_class = _network_class(path)
    try:
        network = network_class(config, shapes)
        with torch.no_grad():
            features = network.eval()(example)
    except Exception as error:
        raise UserError(f"{path} fails for inputs of the shapes {shapes}: {summarize_error(error)}") from error
    if not isinstance(features, Tensor) or features.dim() != 2 or len(features) != count:
        given = list(features.shape) if isinstance(features, Tensor) else f"a {type(features).__name__}"
        raise UserError(
            f"{path} must return a tensor of [batch, features], but for a batch of {count} it returned {given}."
        )
    return network.train(), features.shape[1]


def _network_class(path: str) -> Any:
    cls = import_object(path)
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise UserError(f"{path} is not a network. It must be a subclass of torch.nn.Module.")
    return cls
