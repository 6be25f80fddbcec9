"""Loading a new run's --demos, and checking that its algorithm can learn from them."""

import logging

from volery.common.errors import UserError
from volery.config.experiment import Experiment
from volery.demos.file import Demos
from volery.demos.load import load_demos

logger = logging.getLogger(__name__)


def checked_demos(experiment: Experiment, source: str) -> Demos:
    demos = load_demos(source, experiment.spec, experiment.time_limit, experiment.registered_env)
    if not (demos.has_rewards or experiment.needs.demonstrations):
        raise UserError(
            f"--demos {source} has no rewards, which {experiment.config.algorithm} needs.\n"
            "Add an array named rewards, or use sqil, gail, airl or bc."
        )
    has_own_rewards = experiment.needs.demonstrations or experiment.needs.window.hindsight
    if experiment.regime.pretrain_updates and not (has_own_rewards or demos.rows["reward"].any()):
        raise UserError(
            f"--demos {source} has no rewards other than 0, so {experiment.config.algorithm} cannot tell good actions "
            "from bad.\nAdd the rewards, or use bc."
        )
    if experiment.needs.window.hindsight and demos.lacks_terminal_observations:
        raise UserError(
            f"--demos {source} lacks the goals that its terminal steps achieved, which algo.her needs.\n"
            "Add the next states that the environment returned."
        )
    if 2 * demos.episodes > demos.steps:
        logger.warning(
            "most episodes in --demos have one step. If they should not, check that the end flags are true only at an "
            "end, and that each next state is the following step's state."
        )
    return demos
