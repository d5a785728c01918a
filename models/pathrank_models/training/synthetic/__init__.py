"""Synthetic training data, the only data that the pretrained model is trained on.

`graphs` generates random graphs and requests, `users` simulates a user who rates their paths, and `population`
samples the users. Running this package as a module rebuilds the pretrained model.
"""
