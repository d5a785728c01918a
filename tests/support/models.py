"""Variants of the pretrained model, writes to the control topic, and the processes that run models."""

import time
from contextlib import suppress

import msgspec
import onnx
import psutil
from msgspec.structs import replace
from onnx import TensorProto, helper

from pathrank.embedded.processes import wait_until
from pathrank.rollout.control_state import build_published_record
from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact
from pathrank_schemas.control import Decision, build_record_key


def make_model_variant(name, onnx_bytes=None, **card_fields):
    """Return the pretrained model with other card fields or another graph. Each `name` gives a different version."""
    pretrained = ModelArtifact.read(PRETRAINED_MODEL_DIRECTORY)
    card = replace(pretrained.card, data={"name": name}, **card_fields)
    return ModelArtifact.with_checksums(card, onnx_bytes or pretrained.onnx, pretrained.holdout)


def make_nan_model():
    """Return a model whose scores are NaN for more than three paths. The check at loading uses three, and passes."""
    model = onnx.load_model_from_string(ModelArtifact.read(PRETRAINED_MODEL_DIRECTORY).onnx)
    scores = model.graph.output[0]
    model.graph.node.extend(
        [
            helper.make_node("Shape", [scores.name], ["path_count"], start=-1),
            helper.make_node("Cast", ["path_count"], ["float_path_count"], to=TensorProto.FLOAT),
            helper.make_node("Constant", [], ["max_path_count"], value_float=3.0),
            helper.make_node("Sub", ["max_path_count", "float_path_count"], ["count_difference"]),
            helper.make_node("Sqrt", ["count_difference"], ["offset_or_nan"]),
            helper.make_node("Add", [scores.name, "offset_or_nan"], ["corrupted_scores"]),
        ]
    )
    scores.name = "corrupted_scores"
    return make_model_variant("nan", model.SerializeToString())


def publish_model(stack, artifact):
    """Publish `artifact` without the checks of `pathrank model publish`, and return its version."""
    _write_control_record(stack, build_published_record(artifact, time.time()))
    return artifact.card.version


def publish_decision(stack, rollout_id, action, artifact, blend, agents=None):
    """Publish a rollout decision without checking the gates."""
    decision = Decision(
        rollout=rollout_id,
        action=action,
        timestamp=time.time(),
        model=artifact.card.version,
        agents=agents or artifact.card.agents,
        blend=blend,
        reason="test",
    )
    _write_control_record(stack, decision)


def find_shadow_process(worker):
    """Wait until a rank worker has a shadow process, and return it as a psutil.Process."""
    return _find_child(worker.process.pid, "pathrank.serving.shadow")


def find_shadow_sidecar(worker):
    """Wait until a rank worker's shadow process has a sidecar, and return it as a psutil.Process."""
    return _find_child(find_shadow_process(worker).pid, "pathrank.serving.sidecar")


def find_serving_sidecar(worker):
    """Wait until a rank worker has a sidecar for blended rankings, and return it as a psutil.Process."""
    return _find_child(worker.process.pid, "pathrank.serving.sidecar")


def _find_child(parent_id, module):
    def find_process():
        for child in psutil.Process(parent_id).children():
            with suppress(psutil.NoSuchProcess):
                if module in child.cmdline():
                    return child
        return None

    return wait_until(module, find_process)


def _write_control_record(stack, record):
    topic = stack.settings.kafka.topics["control"]
    stack.producer.send(topic, value=msgspec.json.encode(record), key=build_record_key(record)).get(timeout=30)
