"""Computes sentence embeddings with all-MiniLM-L6-v2, and caches them in the user's cache directory."""

import os
from functools import cache
from hashlib import sha256
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import CompiledTokenizer, Tokenizer

from pathrank_models.ssm.runtime import onnxruntime

MODEL_NAME = "Xenova/all-MiniLM-L6-v2"
_MAX_TOKENS = 256


def embed_texts(texts: list[str]) -> np.ndarray:
    """Return unit-length embeddings with shape (text, dimension). The first cache miss downloads the model."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache_key = sha256(repr((MODEL_NAME, texts)).encode()).hexdigest()[:24]
    cache_path = cache_home / "pathrank" / "embeddings" / f"{cache_key}.npy"
    if not cache_path.exists():
        embeddings = np.array([embed_text(text) for text in texts])
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        # The rename is atomic, so an interrupted or concurrent run cannot leave a partial cache file.
        temporary_path = cache_path.with_suffix(f".{os.getpid()}.npy")
        np.save(temporary_path, embeddings)
        temporary_path.replace(cache_path)
    return np.load(cache_path)


@cache
def load_onnx_model(model_name: str) -> tuple[CompiledTokenizer, onnxruntime.InferenceSession]:
    """Return the tokenizer and a single-threaded session of a model on the Hugging Face Hub."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(hf_hub_download(model_name, "onnx/model.onnx"), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(model_name, "tokenizer.json")).compile()
    return tokenizer, session


def embed_text(text: str) -> np.ndarray:
    """Return the normalized mean of the token embeddings of `text`."""
    tokenizer, session = load_onnx_model(MODEL_NAME)
    encoding = tokenizer.encode(text)
    unpadded_ids = np.array(encoding.ids)[np.array(encoding.attention_mask, bool)]
    token_ids = unpadded_ids[None, :_MAX_TOKENS]
    inputs = {
        "input_ids": token_ids,
        "attention_mask": np.ones_like(token_ids),
        "token_type_ids": np.zeros_like(token_ids),
    }
    hidden_states = session.run(None, inputs)[0]
    mean_embedding = hidden_states[0].mean(axis=0)
    return mean_embedding / np.linalg.norm(mean_embedding)
