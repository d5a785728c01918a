"""Publishing models and running their rollouts. The rules that are applied here are in `pathrank_models.rollout`.

Published models and rollout decisions are records in the control topic. `control_state` folds them into the current
state, which workers keep up to date with `control_follower` and commands access with `control_topic`.
`controller` advances and ends rollouts, `auto_start` starts them, and `service` implements the operator's commands.
They get their measurements from `evidence`, `gate_report` and `holdout`. `status` describes a rollout to the operator.
"""
