groups:
  - name: volery
    rules:
      - alert: VoleryStalled
        # The closing evaluation takes no steps, and may be long.
        expr: |
          sum by (run) (volery_state{state=~"starting|running"}) == 1
          and on (run) changes(volery_env_steps_total[5m]) + changes(volery_updates_total[5m]) == 0
          unless on (run) (
            volery_env_steps_total >= volery_target_env_steps
            and on (run) rate(volery_role_seconds_total{role="evaluator", activity="working"}[5m]) > 0
          )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} takes no steps and does no updates. `volery status` says who waits for whom."

      - alert: VoleryFailed
        expr: sum by (run) (volery_state{state="failed"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has failed. `volery status` gives the cause."

      - alert: VoleryRestartLoop
        expr: sum by (run, role) (changes(volery_restarts_total{cause!~"node_lost|displaced"}[10m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} of {{ $labels.run }} keeps restarting. See logs/supervisor.log."

      - alert: VoleryNonFiniteLoss
        expr: sum by (run) (increase(volery_restarts_total{role="learner", cause="non_finite"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "A loss or weight of {{ $labels.run }} was not finite, and the learner went back to a checkpoint."

      - alert: VoleryBadSteps
        # The second term is for steps that went bad before the first scrape, which `increase` never sees.
        expr: |
          sum by (run) (
            increase(volery_bad_steps_total[15m]) > 0
            or (volery_bad_steps_total > 0 unless volery_bad_steps_total offset 15m)
            or volery_eval_bad_episodes > 0
          )
        labels: {severity: warning}
        annotations:
          summary: "The environment of {{ $labels.run }} gives NaNs or other bad values. See logs/supervisor.log."

      - alert: VoleryNotLearning
        expr: |
          sum by (run, problem) (volery_diagnosis) == 1
          and on (run) volery_state{state="running"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} may not be learning ({{ $labels.problem }}). `volery status` says what to try."

      - alert: VoleryStaleCheckpoint
        expr: sum by (run) (volery_checkpoint_age_seconds > 3 * volery_checkpoint_interval_seconds + 300)
          and on (run) changes(volery_updates_total[5m]) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} learns, but saves no checkpoints. Check its disk and its shards."

      - alert: VoleryStaleWeights
        # Actors go on with old weights, or with no learner at all, which only free-running ones do.
        expr: |
          sum by (run) (
            volery_weight_lag_updates > 2 * volery_max_lag_updates + 10
            or (volery_update_backlog > 0 and changes(volery_updates_total[5m]) == 0)
          ) and on (run) changes(volery_env_steps_total[2m]) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The actors of {{ $labels.run }} go on with old weights. Check the learner and the store."
