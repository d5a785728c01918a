"""Keeps a request within the limits, with a sample of its paths in which every relation pattern is represented.

`sampler` lists the paths with `candidates`, orders them with `priority`, and keeps those that fit the `budget`.
"""

from pathrank.client.sampling.sampler import PathSamplingWarning, sample_request

__all__ = ["PathSamplingWarning", "sample_request"]
