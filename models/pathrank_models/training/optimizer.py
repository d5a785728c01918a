"""The training loop: minibatch AdamW with weight averaging and early stopping."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, islice

import numpy as np
from autograd import grad

from pathrank_models.arrays import FloatArray, mark_run_starts
from pathrank_models.evaluation.examination import NO_POSITION, estimate_examination
from pathrank_models.training.batches import TrainingBatch
from pathrank_models.training.export.onnx_graph import Weights
from pathrank_models.training.loss import compute_batch_loss, compute_path_logits
from pathrank_models.training.weight_deltas import WeightDeltas

# Receives the description of the current stage, its completed step count and its total step count.
ProgressCallback = Callable[[str, int, int], None]

# The batch size, in requests, grows with the training set, because larger batches have less noisy gradients.
TARGET_BATCH_COUNT = 250
MIN_BATCH_SIZE = 8
MAX_BATCH_SIZE = 48
# A small training set overfits within an epoch at the maximum rate, so the initial rate grows with the square root of
# the training set's size, and reaches the maximum at this many requests.
MIN_LEARNING_RATE = 3e-3
MAX_LEARNING_RATE = 1e-2
_MAX_LEARNING_RATE_SIZE = 2500
# An epoch is one pass over the training set, clamped to this range of steps.
MIN_STEPS_PER_EPOCH = 40
MAX_STEPS_PER_EPOCH = 1000
MAX_EPOCHS = 40
# Training stops after this many consecutive epochs without a lower validation loss. Each halves the learning rate.
MAX_EPOCHS_WITHOUT_IMPROVEMENT = 3
# A smaller relative decrease of the validation loss does not count as an improvement.
_MIN_IMPROVEMENT = 0.003
# This share of the requests of each batch has no path memory, so that the model also learns to serve a new agent.
PATH_MEMORY_DROPOUT = 0.25

_ADAM_BETA1 = 0.9
_ADAM_BETA2 = 0.99
_ADAM_EPSILON = 1e-8
# The weights are averaged over about this fraction of the steps so far, up to a maximum window.
_AVERAGING_WINDOW_FRACTION = 0.25
_MAX_AVERAGING_WINDOW_STEPS = 200
# The examination curve is estimated from at most this many requests.
_MAX_EXAMINATION_SAMPLE_SIZE = 3000
_MMAP_THRESHOLD_BYTES = 30 << 20


@dataclass(frozen=True)
class Checkpoint:
    """The averaged weights at the end of an epoch. Epoch 0 holds the initial weights."""

    weights: Weights
    epoch: int
    validation_loss: float
    # The curve that `validation_loss` was computed with.
    examination_curve: FloatArray


class _AveragedAdamW:
    """Runs AdamW on a flat vector of weight deltas, and keeps a moving average of that vector."""

    def __init__(self, parameterization: WeightDeltas, learning_rate: float) -> None:
        self.learning_rate = learning_rate
        self._parameterization = parameterization
        self._step_count = 0
        self._deltas = np.zeros(parameterization.size, np.float32)
        self._averaged_deltas = np.zeros_like(self._deltas)
        self._first_moment = np.zeros_like(self._deltas)
        self._second_moment = np.zeros_like(self._deltas)

    def run_step(self, batch: TrainingBatch, examination_curve: FloatArray) -> None:
        """Update the deltas and their average with the gradient of the loss on `batch`."""
        compute_gradient = grad(
            lambda deltas: compute_batch_loss(self._parameterization.to_weights(deltas), batch, examination_curve)
        )
        gradient = compute_gradient(self._deltas)
        self._step_count += 1
        self._first_moment += (1 - _ADAM_BETA1) * (gradient - self._first_moment)
        self._second_moment += (1 - _ADAM_BETA2) * (gradient * gradient - self._second_moment)

        # Only the second moment is bias-corrected, so the first steps are small, as in a learning rate warmup.
        corrected_second_moment = self._second_moment / (1 - _ADAM_BETA2**self._step_count)
        adam_update = self._first_moment / (np.sqrt(corrected_second_moment) + _ADAM_EPSILON)
        weight_decay = self._parameterization.compute_weight_decay(self._deltas)
        self._deltas -= self.learning_rate * (adam_update + weight_decay)

        window_steps = min(1 + _AVERAGING_WINDOW_FRACTION * self._step_count, _MAX_AVERAGING_WINDOW_STEPS)
        self._averaged_deltas += (self._deltas - self._averaged_deltas) / window_steps

    def compute_averaged_weights(self) -> Weights:
        return self._parameterization.to_weights(self._averaged_deltas)


def fit_weights(
    initial_weights: Weights,
    *,
    training_set: Sequence[TrainingBatch],
    validation_set: Sequence[TrainingBatch],
    rng: np.random.Generator,
    progress: ProgressCallback,
) -> Checkpoint:
    """Train from `initial_weights`, and return the checkpoint with the lowest validation loss.

    Each element of `training_set` and `validation_set` holds one request. `progress` is called after every step.

    The examination curve is estimated again after each epoch, as a better model separates it better from relevance.
    """
    # Freeing one large block raises glibc's dynamic mmap threshold, so the arrays of each step reuse heap memory.
    # Otherwise each array is mapped and unmapped, which doubles the training time.
    np.empty(_MMAP_THRESHOLD_BYTES, np.uint8)

    batch_size = min(max(len(training_set) // TARGET_BATCH_COUNT, MIN_BATCH_SIZE), MAX_BATCH_SIZE)
    steps_per_epoch = min(max(len(training_set) // batch_size, MIN_STEPS_PER_EPOCH), MAX_STEPS_PER_EPOCH)
    training_batches = _generate_shuffled_batches(training_set, batch_size, rng)
    validation_batches = _concatenate_in_batches(validation_set, batch_size)
    for batch in validation_batches:
        batch.drop_path_memory(PATH_MEMORY_DROPOUT, rng)
    displayed_set = [request for request in training_set if (request.positions != NO_POSITION).any()]
    sample_stride = len(displayed_set) // _MAX_EXAMINATION_SAMPLE_SIZE + 1
    examination_batches = _concatenate_in_batches(displayed_set[::sample_stride], MAX_BATCH_SIZE)

    def create_checkpoint(weights: Weights, epoch: int, curve: FloatArray) -> Checkpoint:
        losses = (compute_batch_loss(weights, batch, curve) * len(batch.path_counts) for batch in validation_batches)
        return Checkpoint(weights, epoch, float(sum(losses)) / len(validation_set), curve)

    rate_fraction = min(len(training_set) / _MAX_LEARNING_RATE_SIZE, 1) ** 0.5
    learning_rate = max(rate_fraction * MAX_LEARNING_RATE, MIN_LEARNING_RATE)
    optimizer = _AveragedAdamW(WeightDeltas(initial_weights, training_set), learning_rate)
    improved_epoch = 0
    curve = _estimate_curve(initial_weights, examination_batches)
    best = create_checkpoint(initial_weights, 0, curve)
    for epoch in range(1, MAX_EPOCHS + 1):
        stage = f"epoch {epoch}, best validation loss {best.validation_loss:.3f}"
        for step, batch in enumerate(islice(training_batches, steps_per_epoch), start=1):
            batch.drop_path_memory(PATH_MEMORY_DROPOUT, rng)
            optimizer.run_step(batch, curve)
            progress(stage, step, steps_per_epoch)
        weights = optimizer.compute_averaged_weights()
        if examination_batches:
            curve = _estimate_curve(weights, examination_batches)
            # Losses are comparable only under the same curve.
            best = create_checkpoint(best.weights, best.epoch, curve)
        latest = create_checkpoint(weights, epoch, curve)
        if latest.validation_loss < (1 - _MIN_IMPROVEMENT) * best.validation_loss:
            improved_epoch = epoch
        best = min(best, latest, key=lambda checkpoint: checkpoint.validation_loss)
        if epoch - improved_epoch >= MAX_EPOCHS_WITHOUT_IMPROVEMENT:
            break
        if epoch > improved_epoch:
            optimizer.learning_rate /= 2
    return best


def _concatenate_in_batches(requests: Sequence[TrainingBatch], batch_size: int) -> list[TrainingBatch]:
    return [TrainingBatch.concatenate(members) for members in batched(requests, batch_size, strict=False)]


def _estimate_curve(weights: Weights, batches: Sequence[TrainingBatch]) -> FloatArray:
    """Estimate the examination curve of `batches`, given the relevance that the network with `weights` predicts."""
    shown_log_odds = [np.empty(0)]
    for batch in batches:
        # The paths of a node are adjacent, and its odds are the sum of theirs.
        first_path_indexes = np.flatnonzero(mark_run_starts(batch.end_node_indexes))
        node_log_odds = np.logaddexp.reduceat(compute_path_logits(weights, batch), first_path_indexes)
        shown_log_odds.append(node_log_odds[batch.positions != NO_POSITION])
    displays = [display for batch in batches for display in batch.displays]
    return estimate_examination(displays, np.concatenate(shown_log_odds))


def _generate_shuffled_batches(
    training_set: Sequence[TrainingBatch], batch_size: int, rng: np.random.Generator
) -> Iterator[TrainingBatch]:
    """Yield batches of about `batch_size` requests indefinitely, reshuffling before each pass."""
    batch_count = max(len(training_set) // batch_size, 1)
    while True:
        for indexes in np.array_split(rng.permutation(len(training_set)), batch_count):
            yield TrainingBatch.concatenate([training_set[index] for index in indexes.tolist()])
