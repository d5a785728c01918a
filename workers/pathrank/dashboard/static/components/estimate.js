// Renders the API's estimates, which are {value, low, high, sample_size, conclusion} with a 95% confidence interval.

import {formatCount} from "../format.js";
import {createBadge} from "./text.js";

/** An estimate is colored only if its interval excludes "no difference". */
export function getEstimateColorClass(estimate) {
  return {better: "positive", worse: "negative"}[estimate.conclusion] ?? "neutral";
}

export function renderEstimateBadge(estimate) {
  return createBadge(getEstimateColorClass(estimate), getInterval(estimate) ? estimate.conclusion : "too few sessions");
}

/** Returns the estimate's value, or null if its sample is too small for an interval. */
export function getReliableValue({value, low}) {
  return low == null ? null : value;
}

/** Returns [low, high], or null if the sample is too small. */
export function getInterval({low, high}) {
  return low == null ? null : [low, high];
}

export function formatInterval(estimate, formatValue) {
  const sampleSize = `n = ${formatCount(estimate.sample_size)}`;
  const interval = getInterval(estimate);
  return interval ? `95% CI ${interval.map(bound => formatValue(bound)).join(" to ")}, ${sampleSize}` : sampleSize;
}
