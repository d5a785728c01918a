import asyncio

import psutil

from pathrank.serving.model_registry import ModelRegistry
from pathrank.serving.predictor import InferenceRequest, Predictor
from pathrank.settings import Settings
from pathrank.storage.profile_store import ProfileSnapshot
from pathrank_models.pipeline import Interests, Prediction
from tests.support.training_traffic import make_scored_request


def make_inference_request(has_path_memory):
    snapshot = ProfileSnapshot(Interests(), is_complete=True, has_path_memory=has_path_memory)
    return InferenceRequest(make_scored_request(3), snapshot)


def test_shadow_requests_share_one_redis_timeout_and_report_redis_unavailable(blocking_store, monkeypatch):
    settings = Settings(model={"hang_seconds": 1, "deadline_ms": 1000})
    server_process = psutil.Process(blocking_store.server.process.pid)
    profile_store = blocking_store.profile_store
    read_path_memories = profile_store.read_path_memories
    recorded_reads = []

    def record_read(queries, now):
        recorded_reads.append(queries)
        return read_path_memories(queries, now)

    monkeypatch.setattr(profile_store, "read_path_memories", record_read)

    async def predict_during_and_after_outage():
        registry = ModelRegistry(settings)
        predictor = Predictor(settings, profile_store, registry)
        sidecar_task = asyncio.create_task(registry.run_sidecar())
        await registry.sidecar.start_attempted.wait()
        card = await registry.select_newest_model("", ProfileSnapshot(Interests(), is_complete=True))

        async def predict_outcomes(path_memory_flags):
            requests = [make_inference_request(has_path_memory) for has_path_memory in path_memory_flags]
            results = await predictor.predict_in_shadow(card, requests)
            return ["scored" if isinstance(result.outcome, Prediction) else result.outcome for _, result in results]

        server_process.suspend()
        try:
            assert await predict_outcomes([True, True, True, False]) == ["redis_unavailable"] * 3 + ["scored"]
        finally:
            server_process.resume()
        assert len(recorded_reads) == 1
        assert await predict_outcomes([True]) == ["scored"]
        sidecar_task.cancel()
        await asyncio.wait([sidecar_task])

    blocking_store.run(predict_during_and_after_outage())
