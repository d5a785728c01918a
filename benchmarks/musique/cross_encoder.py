"""The neural baseline: ms-marco-MiniLM-L6-v2 reranks the passages with the best start scores."""

import os
import shelve
from hashlib import sha256
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer, Truncation

from benchmarks.locomo import embeddings
from benchmarks.musique.corpus import select_top
from benchmarks.musique.encoder import compute_hidden_states
from benchmarks.musique.requests import RESULT_COUNT
from benchmarks.musique.retrieval import Retrieval
from pathrank_models.ssm.runtime import onnxruntime

MODEL_NAME = "cross-encoder/ms-marco-MiniLM-L6-v2"
_MAX_TOKENS = 512


class CrossEncoder:
    """Reranks `depth` passages. The constructor downloads the model."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._weights = load_file(hf_hub_download(MODEL_NAME, "model.safetensors"))
        self._tokenizer = Tokenizer.from_file(hf_hub_download(MODEL_NAME, "tokenizer.json")).compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(_build_encoder(self._weights).SerializeToString(), options)

    def rank_passages(self, retrieval: Retrieval) -> np.ndarray:
        passages, texts = self._select_passages(retrieval)
        return passages[select_top(self.score_texts(retrieval.text, texts), RESULT_COUNT)]

    def rank_with_cache(self, retrieval: Retrieval) -> np.ndarray:
        """Return the result of `rank_passages`, with the scores cached in the user's cache directory."""
        passages, texts = self._select_passages(retrieval)
        cache_key = sha256(repr((MODEL_NAME, retrieval.text, texts)).encode()).hexdigest()
        cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pathrank"
        cache_directory.mkdir(parents=True, exist_ok=True)
        with shelve.open(cache_directory / "cross-encoder") as scores_by_key:
            if cache_key not in scores_by_key:
                scores_by_key[cache_key] = self.score_texts(retrieval.text, texts)
            return passages[select_top(scores_by_key[cache_key], RESULT_COUNT)]

    def score_texts(self, question: str, texts: list[str]) -> np.ndarray:
        """Return the relevance logit of each of `texts`. Each runs on its own, so that none is padded."""
        truncation = Truncation(_MAX_TOKENS)
        encodings = (self._tokenizer.encode((question, text), padding=None, truncation=truncation) for text in texts)
        first_states = np.array([compute_hidden_states(self._session, encoding)[0] for encoding in encodings])
        weights = self._weights
        pooled = np.tanh(first_states @ weights["bert.pooler.dense.weight"].T + weights["bert.pooler.dense.bias"])
        return pooled @ weights["classifier.weight"][0] + weights["classifier.bias"]

    def _select_passages(self, retrieval: Retrieval) -> tuple[np.ndarray, list[str]]:
        passages = select_top(retrieval.start_scores, self._depth)
        return passages, [retrieval.corpus.passages[passage].full_text for passage in passages]


def _build_encoder(weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    """Return the sentence encoder's ONNX graph with `weights` in place of its own. Both have the same architecture."""
    model = onnx.load(hf_hub_download(embeddings.MODEL_NAME, "onnx/model.onnx"))
    # The exporter transposed the matrix of each linear layer, and left the layer's name only on its node.
    layers_by_input = {
        node.input[1]: node.name.removesuffix("/MatMul").replace("/", ".")
        for node in model.graph.node
        if node.op_type == "MatMul"
    }
    for tensor in model.graph.initializer:
        layer = layers_by_input.get(tensor.name)
        values = weights[f"bert{layer}.weight"].T if layer else weights[f"bert.{tensor.name}"]
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    return model
