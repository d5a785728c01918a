"""The ListNet loss: the cross-entropy of which candidate ranks first, under a softmax of the paths' logits."""

import autograd.numpy as anp
import numpy as np
from autograd.tracer import getval

from pathrank_models.arrays import FloatArray, IntArray
from pathrank_models.evaluation.examination import get_examination
from pathrank_models.ssm import network
from pathrank_models.ssm.network import Tensor, Tensors
from pathrank_models.training.batches import TrainingBatch
from pathrank_models.training.differentiable import ArrayOperations, cast_to_float64, sum_by_group, take_slice

# The fraction of a positive rating that is credited to the rated path. The remainder is credited to its end node.
PATH_LOSS_WEIGHT = 0.25
# Only displayed results can be rated negatively, so a large weight would train the model to demote whatever the
# static scorer ranks first.
NEGATIVE_LOSS_WEIGHT = 0.15
# A softmax is invariant to a shift of a request's logits. Regularizing each request's total odds toward one value
# makes scores comparable between requests.
ANCHOR_LOSS_WEIGHT = 0.02
ANCHOR_LOG_ODDS = 1.5
_EPSILON = 1e-12


def compute_batch_loss(weights: Tensors, batch: TrainingBatch, examination_curve: FloatArray) -> Tensor:
    """Run the network on `batch` and return its loss, which autograd can differentiate with respect to `weights`.

    The odds of a rating are the model's odds times the examination of the result's position. The model therefore
    learns only what the position does not explain.
    """
    log_examination = np.log(get_examination(examination_curve, batch.positions))
    return compute_listnet_loss(compute_path_logits(weights, batch) + log_examination[batch.end_node_indexes], batch)


def compute_path_logits(weights: Tensors, batch: TrainingBatch) -> Tensor:
    """Return the network's log odds for each path of `batch`."""
    ops = ArrayOperations(batch.path_counts)
    embedded = network.embed_categories(ops, weights, batch.inputs["names"])
    terms = network.compute_logit_terms(ops, weights, embedded, batch.inputs)
    path_terms = cast_to_float64(take_slice(terms, network.PATH_TERM_ROW))
    evidence_terms = cast_to_float64(take_slice(terms, network.EVIDENCE_TERM_ROW))
    node_evidence = sum_by_group(evidence_terms, batch.end_node_indexes)
    return path_terms + node_evidence[batch.end_node_indexes]


def compute_listnet_loss(logits: Tensor, batch: TrainingBatch) -> Tensor:
    """Return the mean loss over the requests of `batch`, given one logit for each path.

    The loss raises the probability that a positively rated path ranks first, and lowers it for a negatively rated
    path. An unrated path has no label and only takes part in the softmax, so its logit ends between the two.
    """
    path_counts = batch.path_counts
    request_count = len(path_counts)
    request_indexes = np.arange(request_count).repeat(path_counts)

    # The softmax of each request. Subtracting its maximum, as a constant, prevents overflow.
    first_path_indexes = path_counts.cumsum() - path_counts
    max_logits = np.maximum.reduceat(getval(logits), first_path_indexes)
    odds = anp.exp(logits - max_logits[request_indexes])
    total_odds = sum_by_group(odds, request_indexes)
    probabilities = odds / total_odds[request_indexes]

    node_log_probabilities = _compute_node_log_probabilities(probabilities, request_indexes, batch)
    positive_ratings = np.maximum(batch.ratings, 0)
    positive_rating_sums = np.bincount(request_indexes, positive_ratings)
    path_targets = positive_ratings / (positive_rating_sums[request_indexes] + _EPSILON)
    node_loss = -(1 - PATH_LOSS_WEIGHT) * anp.dot(batch.node_targets, node_log_probabilities)
    positive_loss = node_loss - PATH_LOSS_WEIGHT * anp.dot(path_targets, anp.log(probabilities + _EPSILON))

    negative_ratings = np.minimum(batch.ratings, 0)
    negative_loss = anp.dot(negative_ratings, anp.log(1 + _EPSILON - probabilities))
    anchor_loss = anp.sum((anp.log(total_odds) + max_logits - ANCHOR_LOG_ODDS) ** 2)
    return (positive_loss + NEGATIVE_LOSS_WEIGHT * negative_loss + ANCHOR_LOSS_WEIGHT * anchor_loss) / request_count


def _compute_node_log_probabilities(
    path_probabilities: Tensor, request_indexes: IntArray, batch: TrainingBatch
) -> Tensor:
    """Return the log probability that each end node ranks above the non-relevant paths of its request.

    A path is non-relevant if it is rated negatively or its end node has no positive rating. Positively rated nodes
    therefore do not compete with each other.
    """
    end_node_indexes = batch.end_node_indexes
    node_request_indexes = np.zeros(len(batch.node_targets), np.intp)
    node_request_indexes[end_node_indexes] = request_indexes
    node_mass = sum_by_group(path_probabilities * (batch.ratings >= 0), end_node_indexes) + _EPSILON
    is_non_relevant = (batch.node_targets[end_node_indexes] == 0) | (batch.ratings < 0)
    non_relevant_mass = sum_by_group(path_probabilities * is_non_relevant, request_indexes)
    return anp.log(node_mass / (node_mass + non_relevant_mass[node_request_indexes]))
