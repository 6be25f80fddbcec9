"""A run's config.toml."""

from collections.abc import Callable, Mapping
from typing import Any

from volery.common.secrets import masked
from volery.config.layers import given_layers, merged
from volery.config.schema import Config
from volery.runs.folder import RunFolder
from volery.runs.trust import Named, named_by, refuse_untrusted


def write_config(folder: RunFolder, config: Config) -> None:
    settings = config.model_dump(mode="json")
    folder.config.write(config.to_toml().encode(), private=masked(settings) != settings)


def refuse_untrusted_config(
    folder: RunFolder, given: Mapping[str, Any], used: Callable[[Mapping[str, Any]], set[Named]] = named_by
) -> None:
    """Call it before the config is validated. `given` are the user's own settings, with dotted keys."""
    refuse_untrusted(folder.path, used(merged(given_layers({}, folder.config))) - used(given))
