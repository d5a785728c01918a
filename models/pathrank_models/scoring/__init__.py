"""The static scorer: `score = relevance * affinity * freshness * dampening`. docs/scoring.md has the formulas.

`base_scores` and `dampening` compute the factors that do not depend on the agent, and `personalization` applies its
profile. `filtering` removes candidates, with the rules in `controls`, and `selection` applies `diversity` and the
request's limit.
"""
