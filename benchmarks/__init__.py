"""Benchmarks of speed, memory, fault tolerance and ranking quality. docs/benchmarks.md describes how to run them."""
