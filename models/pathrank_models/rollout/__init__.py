"""The rules of a rollout, as pure functions of measured evidence.

`gates` decides whether a model may start a rollout. `arms` assigns requests to the rollout's arms and ranks them, and
`outcomes` turns their ratings into statistics. From those, `decisions` decides whether the rollout holds, steps up,
completes or ends, using the tests in `sequential`. `config` holds their thresholds.
"""
