"""Offline evaluation: compares a model with the static scorer on feedback that the model was not trained on.

`replay` and `served` turn past traffic into the labeled examples of `examples`, and `examination` estimates their
position bias. `profile_replay` reconstructs past profiles, and `eligibility` removes the candidates that were seen or
muted. `metrics` and `statistics` measure how well the examples are ranked, `comparison` builds the report of
`pathrank evaluate`, and `holdout` stores examples for the rollout gates.
"""
