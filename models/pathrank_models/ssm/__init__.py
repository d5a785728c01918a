"""The path model, a selective state space model (SSM) that scores the candidate paths of a request.

A request passes through these modules in order:

- `batch` groups scored requests, so that one model call serves several.
- `features` encodes a batch as the model's input tensors.
- `inference` runs the ONNX graph, and `padding` splits a large call by path length.
- `outputs` decodes the output tensors into one prediction for each request.
- `fallback` names the reason when there is no prediction.

`network` defines the mathematics that training fits and exports. `artifact`, `card` and `pattern_statistics` define a
model's files, and the `pretrained` directory holds the default model. `runtime` imports onnxruntime, and only
`inference` imports `runtime`, so a process that delegates inference to the sidecar does not load it.
"""
