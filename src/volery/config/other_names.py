"""What Stable-Baselines3, its zoo and CleanRL call Volery's settings. These are answered, and never accepted."""

from collections.abc import Collection

_RATES = "learning_rate", "policy_learning_rate", "critic_learning_rate"
_ROLLOUT = "It counts the steps of all envs together."
_RATIO = "It is gradient_steps divided by the env steps between them."

_NAMES: list[tuple[str, tuple[str, ...], str]] = [
    ("total_timesteps n_timesteps", ("steps",), ""),
    ("n_envs num_envs", ("envs",), "It is for each actor."),
    ("env_id", ("env",), ""),
    ("env_wrapper", ("wrappers",), ""),
    ("frame_stack n_stack", ("stack",), ""),
    ("gamma", ("discount",), ""),
    ("lr learning_rate", _RATES, ""),
    ("policy_lr", ("policy_learning_rate",), ""),
    ("q_lr", ("critic_learning_rate",), ""),
    ("anneal_lr", ("learning_rate_schedule",), ""),
    ("buffer_size", ("capacity",), ""),
    ("learning_starts", ("warmup_steps",), ""),
    ("train_freq train_frequency gradient_steps", ("updates_per_step",), _RATIO),
    ("n_steps num_steps", ("round_steps",), _ROLLOUT),
    ("n_steps", ("n_step",), ""),
    ("num_minibatches minibatch_size", ("batch_size",), "It is the size of one minibatch."),
    ("n_epochs update_epochs", ("epochs",), ""),
    ("clip_range clip_coef", ("ratio_clip",), ""),
    ("clip_range_vf clip_vloss", ("value_clip",), ""),
    ("ent_coef alpha", ("entropy_weight", "temperature"), ""),
    ("autotune", ("learn_temperature",), ""),
    ("vf_coef", ("value_weight",), ""),
    ("max_grad_norm", ("max_gradient_norm",), ""),
    ("normalize_advantage norm_adv", ("normalize_advantages",), ""),
    ("normalize norm_obs", ("normalize_observations",), ""),
    ("norm_reward", ("normalize_rewards", "normalize_returns"), ""),
    ("net_arch policy_kwargs", ("width", "depth"), ""),
    ("activation_fn", ("activation",), ""),
    ("log_std_init", ("initial_std",), "It is not a logarithm."),
    ("target_update_interval target_network_frequency", ("target_interval",), "It counts updates, not env steps."),
    ("exploration_fraction", ("epsilon_steps",), "It is a number of steps, not a fraction."),
    ("exploration_initial_eps start_e", ("epsilon_start",), ""),
    ("exploration_final_eps end_e", ("epsilon_end",), ""),
    ("policy_frequency", ("policy_delay",), ""),
    ("action_noise noise_type", ("noise",), ""),
    ("exploration_noise", ("noise_std",), ""),
    ("target_policy_noise policy_noise", ("target_noise_std",), ""),
    ("noise_clip", ("target_noise_clip",), ""),
    ("n_atoms", ("atoms",), ""),
    ("v_min", ("value_min",), ""),
    ("v_max", ("value_max",), ""),
    ("replay_buffer_class", ("her",), ""),
    ("n_sampled_goal", ("her_goals",), ""),
    ("goal_selection_strategy", ("her_strategy",), ""),
    ("n_critics", ("critics",), ""),
    ("eval_freq", ("every",), ""),
    ("n_eval_episodes", ("episodes",), ""),
    ("save_freq", ("policy_every",), ""),
    ("capture_video", ("video",), ""),
    ("cuda", ("device",), ""),
]
"""Their names, the last parts of the keys that those may mean, and what differs."""
OTHER_NAMES = frozenset(name for names, _, _ in _NAMES for name in names.split())


def answer_to(name: str, known: Collection[str]) -> str | None:
    """Says which of the `known` keys another library's name stands for."""
    for names, meant, note in _NAMES:
        if name in names.split() and (keys := [key for key in known if key.rpartition(".")[2] in meant]):
            return f" Did you mean {' or '.join(keys)}? {note}".rstrip()
    return None
