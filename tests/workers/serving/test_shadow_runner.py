import asyncio
import json
import time
from dataclasses import replace

import numpy as np
import uvloop

from pathrank.serving.model_registry import ModelRegistry
from pathrank.serving.predictor import Predictor
from pathrank.serving.shadow.job import ShadowJob, deserialize_jobs, serialize_jobs
from pathrank.serving.shadow.runner import ShadowRunner
from pathrank.settings import Settings, load_settings
from pathrank.storage.profile_store import ProfileSnapshot
from pathrank_models import pipeline
from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact
from pathrank_models.ssm.batch import InferenceBatch
from pathrank_models.ssm.card import Vocabulary
from pathrank_models.ssm.features.encoding import encode_model_inputs
from pathrank_models.ssm.inference import ModelSession, predict_request
from tests.support.messages import make_request


class RecordingProducer:
    """Records the sizes of the records of each `publish_records` call."""

    def __init__(self):
        self.batches = []

    async def publish_records(self, kind, records):
        self.batches.append([len(record.value) for record in records])
        return {}


def make_job(request, settings):
    parsed = pipeline.parse_message(json.dumps(request).encode(), settings, time.time())
    base_scores = pipeline.compute_base_scores(pipeline.find_candidate_paths(parsed))
    scored = pipeline.personalize_scores(base_scores, pipeline.Interests())
    snapshot = ProfileSnapshot(pipeline.Interests(), is_complete=True)
    return ShadowJob(scored, parsed_at=time.time(), requested_at_ms=0, snapshot=snapshot)


def test_serialized_jobs_give_the_same_shadow_records_and_hold_no_settings(tmp_path):
    config_path = tmp_path / "pathrank.toml"
    config_path.write_text('api.token = "secret-token"\npresets.short.bounds.max_diversified = 1')
    settings = load_settings(config_path)
    artifact = ModelArtifact.read(PRETRAINED_MODEL_DIRECTORY)
    session = ModelSession(artifact.onnx)
    nodes = [{"id": f"n{index}", "features": [f"f{index // 3}"], "community": index % 2} for index in range(9)]
    nodes[8] |= {"id": "cafe\u0301", "constraint": True}
    edges = [{"source": "app", "target": node["id"], "strength": 1 - index / 50} for index, node in enumerate(nodes)]
    jobs = [
        make_job(make_request("ada", nodes=nodes, edges=edges, limit=4, **fields), settings)
        for fields in ({}, {"diversity": 0.9}, {"diversity": 0.9, "preset": "short"})
    ]

    def build_record(job):
        prediction = predict_request(session, artifact.card, job.scored, None)
        return pipeline.build_shadow_record(job.scored, "model", prediction)

    expected_records = list(map(build_record, jobs))
    assert expected_records[1].static_order != expected_records[2].static_order
    data = serialize_jobs(jobs)
    assert b"secret-token" not in data
    assert list(map(build_record, deserialize_jobs(data, settings))) == expected_records


def test_serialized_job_gives_the_same_inputs_to_a_model_that_reads_texts_and_signals():
    settings = Settings()
    vocabulary = Vocabulary([], ["uses"], ["votes"], 0, edge_signals=["votes"], has_coverage=True, query_terms=[1])
    nodes = [{"id": name, "text": f"{name} builds", "signals": {"votes": len(name)}} for name in ("maven", "ant")]
    edges = [{"source": "app", "target": node["id"], "type": "uses", "signals": node["signals"]} for node in nodes]
    job = make_job(make_request("ada", nodes=nodes, edges=edges, query="maven builds"), settings)
    expected_inputs = encode_model_inputs(InferenceBatch([job.scored]), vocabulary)
    (received_job,) = deserialize_jobs(serialize_jobs([job]), settings)
    np.testing.assert_equal(encode_model_inputs(InferenceBatch([received_job.scored]), vocabulary), expected_inputs)


def test_records_are_published_in_batches_under_512_kib_and_an_invalid_job_is_skipped():
    settings = Settings(model={"deadline_ms": 2000})
    producer = RecordingProducer()
    edges = [{"source": "app", "target": f"{index:0200}"} for index in range(100)]
    valid_job = make_job(make_request("ada", nodes=[], edges=edges, limit=100), settings)
    invalid_job = make_job(make_request("ada"), settings)
    invalid_job.scored = replace(invalid_job.scored, related=invalid_job.scored.related + 1000)

    async def run_jobs():
        registry = ModelRegistry(settings)
        predictor = Predictor(settings, store=None, registry=registry)
        runner = ShadowRunner(settings, registry=registry, predictor=predictor, producer=producer)
        sidecar_task = asyncio.create_task(registry.run_sidecar())
        await registry.sidecar.start_attempted.wait()
        await runner.run_jobs([valid_job] * 15 + [invalid_job] + [valid_job] * 15)
        sidecar_task.cancel()
        await asyncio.wait([sidecar_task])

    uvloop.run(run_jobs())
    record_count = sum(len(batch) for batch in producer.batches)
    assert len(producer.batches) < record_count == 30
    assert max(sum(batch) for batch in producer.batches) < 512 * 1024
