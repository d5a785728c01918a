"""Embeds a question and each of its words, in one pass of the sentence encoder."""

from typing import NamedTuple

import numpy as np
from tokenizers import Encoding

from benchmarks.locomo.embeddings import MODEL_NAME, load_onnx_model
from pathrank_models.ssm.runtime import onnxruntime

_CONTINUATION_PREFIX = "##"


class QuestionEmbedding(NamedTuple):
    # The same vector as `embed_text` returns.
    sentence: np.ndarray
    # Each word of the question, with the sum of the hidden states of its tokens.
    words: list[tuple[str, np.ndarray]]


def embed_question(text: str) -> QuestionEmbedding:
    """Return the embeddings of `text`. The first call downloads the model."""
    tokenizer, session = load_onnx_model(MODEL_NAME)
    encoding = tokenizer.encode(text, padding=None)
    hidden_states = compute_hidden_states(session, encoding)
    words: list[tuple[str, np.ndarray]] = []
    # The first and the last token are [CLS] and [SEP].
    for token_id, state in zip(encoding.ids[1:-1], hidden_states[1:-1], strict=True):
        token = tokenizer.id_to_token(token_id)
        if token.startswith(_CONTINUATION_PREFIX):
            prefix, prefix_state = words[-1]
            words[-1] = (prefix + token.removeprefix(_CONTINUATION_PREFIX), prefix_state + state)
        else:
            words.append((token, state))
    mean_state = hidden_states.mean(axis=0)
    return QuestionEmbedding(mean_state / np.linalg.norm(mean_state), words)


def compute_hidden_states(session: onnxruntime.InferenceSession, encoding: Encoding) -> np.ndarray:
    """Return the output of a BERT encoder for one sequence, with shape (token, dimension)."""
    inputs = {"input_ids": encoding.ids, "attention_mask": encoding.attention_mask, "token_type_ids": encoding.type_ids}
    return session.run(None, {name: np.array([values], np.int64) for name, values in inputs.items()})[0][0]
