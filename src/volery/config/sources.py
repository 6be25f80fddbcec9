"""Checking that a run's sources of steps fit its algorithm: actors, clients, demonstrations and relabelled goals."""

from volery.actors.env_factory import EnvInfo
from volery.common.errors import UserError
from volery.common.replay import ACHIEVED_GOAL, DESIRED_GOAL, SampleWindow
from volery.config.regimes import regime_for
from volery.config.schema import NO_ENV_GIVEN, Config
from volery.learner.algorithms.base import Requirements


def check_sources(config: Config, needs: Requirements) -> None:
    """Nothing here depends on the spaces, so a run can check it before its first client has come."""
    name, regime = config.algorithm, regime_for(config)
    if needs.demonstrations and not config.demos:
        raise UserError(f"{name} learns from demonstrations.\nGive them with --demos; `volery record` makes some.")
    regime.check(config, needs)
    if config.algo.demo_share and not (config.demos or config.may_have_interventions):
        raise UserError(
            "algo.demo_share is set (by you or a preset), but there are no --demos.\n"
            "Give some, or take interventions with --listen or --intervention-key."
        )
    if regime.collects_steps and not config.listen and not (config.has_env and config.actors.count):
        raise UserError(
            "actors.count is 0, but only a run with --listen needs no actor." if config.has_env else NO_ENV_GIVEN
        )
    if not config.has_env:
        _check_without_env(config)
    if not config.eval.every and (rules := config.stop.score_rules):
        cause = "eval.every is 0." if config.for_evaluation.has_env else "there is no environment. Give --eval.env ID."
        raise UserError(f"stop.{rules[0]} is decided by evaluations, but {cause}")
    if config.algo.her and not config.for_evaluation.has_env:
        raise UserError("algo.her needs an environment's compute_reward. Give --env or --eval.env.")
    if config.may_have_interventions:
        _check_outside_actions(config, needs)


def _check_without_env(config: Config) -> None:
    needing_env: dict[str, object] = {
        "actors.count": config.actors.count,
        "actors.colocate": config.actors.colocate,
        "intervention_key": config.intervention_key,
        "env_kwargs": config.env_kwargs,
        "pixels.translator": config.pixels.translator,
    }
    if not config.eval.env:
        needing_env |= {
            "eval.every": config.eval.every,
            "wrappers": config.wrappers,
            "pixels.render": config.pixels.render,
        }
    if key := next((key for key, value in needing_env.items() if value), None):
        flag = "--eval.env" if key.startswith("eval.") else "--env"
        raise UserError(f"{key} is set, but the run has no environment. Leave it out, or give {flag} ID.")


def _check_outside_actions(config: Config, needs: Requirements) -> None:
    flag = "--listen" if config.listen else "--intervention-key"
    if config.actors.colocate:
        raise UserError(f"a colocated run cannot have {flag}. Leave out actors.colocate.")
    if needs.window.extras:
        raise UserError(
            f"{config.algorithm} stores {min(needs.window.extras)} with each action, so it cannot have {flag}."
        )
    if config.intervention_key and config.pixels.action_repeat > 1:
        raise UserError(
            "somebody may take over in only some of an action's repeats, and one action is stored for all of them.\n"
            "Repeat actions inside the environment, and set --pixels.action-repeat 1."
        )


def check_hindsight(config: Config, window: SampleWindow, env_info: EnvInfo) -> None:
    """Refuses what relabelling cannot do exactly."""
    if not config.algo.her:
        return
    goals = [env_info.spec.observation.get(name) for name in (ACHIEVED_GOAL, DESIRED_GOAL)]
    forms = {(goal.shape, goal.dtype) if goal and not goal.picture else None for goal in goals}
    if len(forms) > 1 or None in forms:
        raise UserError(
            f"algo.her needs a goal env, but {config.task_name} observes {', '.join(env_info.spec.observation)}.\n"
            "Give it a Dict with achieved_goal and desired_goal: two arrays of one shape and dtype, and not images."
        )
    refusals = {
        "is not supported by this algorithm": not window.hindsight,
        "recomputes the reward of one step. Set --algo.n-step 1": window.n_step > 1,
        f"recomputes one step, but {config.algorithm} learns from sequences. Use dqn or sac": window.sequence,
        f"recomputes the environment's reward, which {config.algorithm} does not learn from": window.reward is not None,
        "recomputes the reward of one env step. Set --pixels.action-repeat 1": config.pixels.action_repeat > 1,
        "would have to build the simulator a second time, so it cannot take a tensor env": env_info.is_tensor_env,
        "has no use with a discount of 0": not window.discount,
        "cannot take several agents": env_info.agents,
    }
    if reason := next((reason for reason, applies in refusals.items() if applies), None):
        raise UserError(f"algo.her {reason}.")
