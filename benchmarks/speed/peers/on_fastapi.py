"""The ranking service that a user would write: FastAPI, pydantic, one Redis read, the plain ranker and LightGBM.

It validates the body from its bytes and encodes the response with orjson, which avoids FastAPI's slower defaults.
Unlike pathrank, it logs nothing to Kafka, reads no path memory and computes no attribution.

Its arguments are the port and the file of the LightGBM model.
"""

import secrets
import sys
import time

import fastapi
import lightgbm
import orjson
import uvicorn
from pydantic import ValidationError
from redis.asyncio import Redis

from benchmarks.speed.peers.boosted_trees import add_model_scores
from benchmarks.speed.peers.job import REDIS_URL
from benchmarks.speed.peers.plain_profiles import read_interests
from benchmarks.speed.peers.plain_ranker import rank_request
from benchmarks.speed.peers.plain_request import Request
from pathrank.serving.subprocesses.memory_tuning import tune_memory
from pathrank.settings import load_settings
from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact


def create_app(booster: lightgbm.Booster) -> fastapi.FastAPI:
    app = fastapi.FastAPI()
    redis = Redis.from_url(REDIS_URL)
    vocabulary = ModelArtifact.read(PRETRAINED_MODEL_DIRECTORY).card.vocabulary
    authorization = f"Bearer {load_settings().api.token.get_secret_value()}"

    @app.post("/v1/rank")
    async def serve_ranking(http_request: fastapi.Request) -> fastapi.Response:
        if not secrets.compare_digest(http_request.headers.get("Authorization", ""), authorization):
            raise fastapi.HTTPException(401)
        try:
            request = Request.model_validate_json(await http_request.body())
        except ValidationError as error:
            raise fastapi.HTTPException(400, str(error)) from None
        now = time.time()
        ranked = rank_request(request, await read_interests(redis, request.agent_id, now), now)
        add_model_scores(ranked, booster, vocabulary, now)
        return fastapi.Response(orjson.dumps(ranked.ranking), media_type="application/json")

    return app


if __name__ == "__main__":
    _, port, booster_path = sys.argv
    application = create_app(lightgbm.Booster(model_file=booster_path))
    # A pathrank worker has the same memory settings.
    tune_memory()
    uvicorn.run(application, port=int(port), loop="uvloop", http="httptools", log_level="warning", access_log=False)
