"""Exports trained weights to ONNX: `tracer` records array code as graph nodes, and `onnx_graph` builds the model."""
