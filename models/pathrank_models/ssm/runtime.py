"""The only module that imports onnxruntime. It disables the telemetry that official builds send to Microsoft."""

import os

# onnxruntime reads this when it initializes. It then creates no uploader and no persistent device id.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

__all__ = ["onnxruntime"]

if os.environ["ORT_DISABLE_TELEMETRY"] != "0":
    # The variable has no effect if the host application has already initialized onnxruntime.
    onnxruntime.disable_telemetry_events()
