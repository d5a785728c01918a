"""Reads, verifies and writes a model directory. Reading a model executes no code from it."""

from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

import msgspec
from msgspec.structs import replace

from pathrank_models.ssm.card import FEATURE_FORMAT, SUPPORTED_FEATURE_FORMATS, ModelCard
from pathrank_schemas.errors import PathrankError

PRETRAINED_MODEL_DIRECTORY = Path(__file__).parent / "pretrained"

CARD_FILE_NAME = "card.json"
ONNX_FILE_NAME = "model.onnx"
HOLDOUT_FILE_NAME = "benchmark.json.xz"

_VERSION_LENGTH = 12


class ModelError(PathrankError, ValueError):
    """A model is missing, corrupt, or incompatible with this version of pathrank."""


@dataclass(frozen=True)
class ModelArtifact:
    """The contents of the three files of a model directory."""

    card: ModelCard
    # The serialized ONNX graph, including its weights.
    onnx: bytes = field(repr=False)
    # The labeled requests that were held out of training, as `evaluation.holdout` serializes them.
    holdout: bytes = field(repr=False)

    @classmethod
    def with_checksums(cls, card: ModelCard, onnx: bytes, holdout: bytes) -> ModelArtifact:
        """Return an artifact whose card has the checksums and the version of these contents."""
        card = replace(card, checksums=_compute_checksums(onnx, holdout))
        card = replace(card, version=_compute_version(card))
        return cls(card, onnx, holdout)

    @classmethod
    def read(cls, directory: Path | str) -> ModelArtifact:
        """Read and verify the model in `directory`.

        Raises ModelError if a file cannot be read, the card cannot be decoded, or `verify` fails.
        """
        try:
            card_json = Path(directory, CARD_FILE_NAME).read_bytes()
            onnx = Path(directory, ONNX_FILE_NAME).read_bytes()
            holdout = Path(directory, HOLDOUT_FILE_NAME).read_bytes()
            card = msgspec.json.decode(card_json, type=ModelCard)
            artifact = cls(card, onnx, holdout)
            artifact.verify()
        except OSError as error:
            raise ModelError(
                f"{directory} is not a model directory: cannot read {error.filename} ({error.strerror})"
            ) from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ModelError(f"{directory}: {CARD_FILE_NAME} is not a model card ({error})") from None
        except ModelError as error:
            raise ModelError(f"{directory}: {error}") from None
        return artifact

    def verify(self) -> None:
        """Raise ModelError unless the feature format is supported and the checksums and the version match."""
        card = self.card
        if card.feature_format not in SUPPORTED_FEATURE_FORMATS:
            raise ModelError(
                f"the model has feature format {card.feature_format}, "
                f"but this pathrank reads formats up to {FEATURE_FORMAT}: train it again"
            )
        for file_name, checksum in _compute_checksums(self.onnx, self.holdout).items():
            if card.checksums.get(file_name) != checksum:
                raise ModelError(
                    f"{file_name} does not match the checksum in {CARD_FILE_NAME}: it is truncated or was changed"
                )
        if card.version != _compute_version(card):
            raise ModelError(
                f"{CARD_FILE_NAME} does not match its version {card.version!r}: it was changed after training"
            )

    def write(self, directory: Path | str) -> None:
        """Write the three files into `directory`, creating it if necessary and replacing existing files."""
        directory = Path(directory)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / ONNX_FILE_NAME).write_bytes(self.onnx)
        (directory / HOLDOUT_FILE_NAME).write_bytes(self.holdout)
        (directory / CARD_FILE_NAME).write_bytes(format_card(self.card) + b"\n")


def format_card(card: ModelCard) -> bytes:
    """Return the card as indented JSON, as it is stored in card.json."""
    return msgspec.json.format(msgspec.json.encode(card))


def _compute_checksums(onnx: bytes, holdout: bytes) -> dict[str, str]:
    return {ONNX_FILE_NAME: sha256(onnx).hexdigest(), HOLDOUT_FILE_NAME: sha256(holdout).hexdigest()}


def _compute_version(card: ModelCard) -> str:
    canonical_json = msgspec.json.encode(replace(card, version=""), order="sorted")
    return sha256(canonical_json).hexdigest()[:_VERSION_LENGTH]
