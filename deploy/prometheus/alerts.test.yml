# promtool test rules deploy/prometheus/alerts.test.yml
# Each case has a run that must raise the alert, and one much like it that must not.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'volery_state{run="stuck", state="running"}', values: 1x20}
      - {series: 'volery_env_steps_total{run="stuck"}', values: 0 10 20x18}
      - {series: 'volery_updates_total{run="stuck"}', values: 5x20}
      - {series: 'volery_target_env_steps{run="stuck"}', values: 100x20}
      - {series: 'volery_role_seconds_total{run="stuck", role="evaluator", activity="working"}', values: 0+60x20}
      - {series: 'volery_state{run="catching-up", state="running"}', values: 1x20}
      - {series: 'volery_env_steps_total{run="catching-up"}', values: 20x20}
      - {series: 'volery_updates_total{run="catching-up"}', values: 0+1x20}
      - {series: 'volery_state{run="scoring", state="running"}', values: 1x20}
      - {series: 'volery_env_steps_total{run="scoring"}', values: 100x20}
      - {series: 'volery_updates_total{run="scoring"}', values: 5x20}
      - {series: 'volery_target_env_steps{run="scoring"}', values: 100x20}
      - {series: 'volery_role_seconds_total{run="scoring", role="evaluator", activity="working"}', values: 0+60x20}
      - {series: 'volery_state{run="dead", state="running"}', values: 1 0x19}
      - {series: 'volery_state{run="dead", state="failed"}', values: 0 1x19}
      - {series: 'volery_env_steps_total{run="dead"}', values: 20x20}
      - {series: 'volery_updates_total{run="dead"}', values: 5x20}
      - {series: 'volery_state{run="retried", state="failed"}', values: 0x13 1 1 0x4}
    alert_rule_test:
      - {eval_time: 8m, alertname: VoleryStalled}
      - eval_time: 15m
        alertname: VoleryStalled
        exp_alerts:
          - exp_labels: {run: stuck, severity: critical}
            exp_annotations:
              summary: stuck takes no steps and does no updates. `volery status` says who waits for whom.
      - eval_time: 15m
        alertname: VoleryFailed
        exp_alerts:
          - exp_labels: {run: dead, severity: critical}
            exp_annotations: {summary: dead has failed. `volery status` gives the cause.}

  - interval: 1m
    input_series:
      - {series: 'volery_restarts_total{run="loop", role="actor", cause="error"}', values: 0 0 1 1 2 2x24}
      - {series: 'volery_restarts_total{run="loop", role="actor", cause="hung"}', values: 0x5 1x24}
      - {series: 'volery_restarts_total{run="spot", role="actor", cause="node_lost"}', values: 0+8x30}
      - {series: 'volery_restarts_total{run="once", role="actor", cause="died"}', values: 0 0 8x28}
      - {series: 'volery_restarts_total{run="once", role="learner", cause="non_finite"}', values: 0x30}
      - {series: 'volery_restarts_total{run="nan", role="learner", cause="non_finite"}', values: 0x5 1x24}
    alert_rule_test:
      - eval_time: 8m
        alertname: VoleryRestartLoop
        exp_alerts:
          - exp_labels: {run: loop, role: actor, severity: warning}
            exp_annotations: {summary: The actor of loop keeps restarting. See logs/supervisor.log.}
      - eval_time: 8m
        alertname: VoleryNonFiniteLoss
        exp_alerts:
          - exp_labels: {run: nan, severity: critical}
            exp_annotations:
              summary: A loss or weight of nan was not finite, and the learner went back to a checkpoint.
      - {eval_time: 30m, alertname: VoleryRestartLoop}
      - {eval_time: 30m, alertname: VoleryNonFiniteLoss}

  - interval: 1m
    input_series:
      - {series: 'volery_checkpoint_age_seconds{run="unsaved"}', values: 0+60x10}
      - {series: 'volery_checkpoint_interval_seconds{run="unsaved"}', values: 30x10}
      - {series: 'volery_updates_total{run="unsaved"}', values: 0+9x10}
      - {series: 'volery_checkpoint_age_seconds{run="hourly"}', values: 0+60x10}
      - {series: 'volery_checkpoint_interval_seconds{run="hourly"}', values: 3600x10}
      - {series: 'volery_updates_total{run="hourly"}', values: 0+9x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: VoleryStaleCheckpoint
        exp_alerts:
          - exp_labels: {run: unsaved, severity: warning}
            exp_annotations: {summary: "unsaved learns, but saves no checkpoints. Check its disk and its shards."}

  - interval: 1m
    input_series:
      - {series: 'volery_weight_lag_updates{run="behind"}', values: 0+200x10}
      - {series: 'volery_max_lag_updates{run="behind"}', values: 256x10}
      - {series: 'volery_env_steps_total{run="behind"}', values: 0+9x10}
      - {series: 'volery_update_backlog{run="no-learner"}', values: 0+9x10}
      - {series: 'volery_updates_total{run="no-learner"}', values: 7x10}
      - {series: 'volery_env_steps_total{run="no-learner"}', values: 0+9x10}
      - {series: 'volery_weight_lag_updates{run="warming-up"}', values: 256x10}
      - {series: 'volery_max_lag_updates{run="warming-up"}', values: 256x10}
      - {series: 'volery_update_backlog{run="warming-up"}', values: 0x10}
      - {series: 'volery_updates_total{run="warming-up"}', values: 0x10}
      - {series: 'volery_env_steps_total{run="warming-up"}', values: 0+9x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: VoleryStaleWeights
        exp_alerts:
          - exp_labels: {run: behind, severity: warning}
            exp_annotations: {summary: The actors of behind go on with old weights. Check the learner and the store.}
          - exp_labels: {run: no-learner, severity: warning}
            exp_annotations:
              summary: The actors of no-learner go on with old weights. Check the learner and the store.

  - interval: 1m
    input_series:
      - {series: 'volery_bad_steps_total{run="flaky"}', values: 0x20 0+3x20}
      - {series: 'volery_bad_steps_total{run="mended"}', values: 9x40}
      - {series: 'volery_bad_steps_total{run="sound"}', values: 0x40}
      - {series: 'volery_eval_bad_episodes{run="sound"}', values: 0x40}
      - {series: 'volery_eval_bad_episodes{run="unscored"}', values: 0x20 2x20}
    alert_rule_test:
      - eval_time: 5m
        alertname: VoleryBadSteps
        exp_alerts:
          - exp_labels: {run: mended, severity: warning}
            exp_annotations: {summary: The environment of mended gives NaNs or other bad values. See logs/supervisor.log.}
      - eval_time: 30m
        alertname: VoleryBadSteps
        exp_alerts:
          - exp_labels: {run: flaky, severity: warning}
            exp_annotations: {summary: The environment of flaky gives NaNs or other bad values. See logs/supervisor.log.}
          - exp_labels: {run: unscored, severity: warning}
            exp_annotations:
              summary: The environment of unscored gives NaNs or other bad values. See logs/supervisor.log.

  - interval: 1m
    input_series:
      - {series: 'volery_diagnosis{run="stuck", problem="useless_critic"}', values: 1x10}
      - {series: 'volery_diagnosis{run="stuck", problem="no_improvement"}', values: 0x10}
      - {series: 'volery_diagnosis{run="over", problem="no_improvement"}', values: 1x10}
      - {series: 'volery_state{run="stuck", state="running"}', values: 1x10}
      - {series: 'volery_state{run="over", state="running"}', values: 0x10}
    alert_rule_test:
      - eval_time: 5m
        alertname: VoleryNotLearning
        exp_alerts:
          - exp_labels: {run: stuck, problem: useless_critic, severity: warning}
            exp_annotations: {summary: "stuck may not be learning (useless_critic). `volery status` says what to try."}
