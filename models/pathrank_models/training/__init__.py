"""Trains a path model on past requests and the feedback that they received.

`trainer.train_model` is the entry point. It `splits` the requests, learns a `vocabulary` with its `query_groups`,
encodes the examples as a `dataset` of `batches` with out-of-fold `pattern_counts`, initializes the `weights`, minimizes
the `loss` with the `optimizer`, and writes the ONNX graph with `export`. `differentiable` is the autograd backend of
the network, and `weight_deltas` is the parameterization that the optimizer updates. `synthetic` generates the training
data of the pretrained model, and `schedule` decides when to retrain.
"""
