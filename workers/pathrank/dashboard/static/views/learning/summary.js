// Renders the summary of a model: its status headline, its metric tiles and its gates.

import {createCardHeader, createTiles} from "../../components/card.js";
import {formatInterval, getReliableValue, renderEstimateBadge} from "../../components/estimate.js";
import {createBadge, createUserText} from "../../components/text.js";
import {createElement} from "../../dom.js";
import {
  formatCount, formatDateTime, formatDecimal, formatMilliseconds, formatModelScope, formatPercent, formatSigned,
  pluralize,
} from "../../format.js";

const GATE_LABELS = {
  multi_hop_gain: "Multi-hop gain over static",
  live_model: "Not below the live model",
  constraints: "No suppressed constraint",
  latency: "Latency",
  correlation: "Scores correlate with feedback",
};

export function renderHeadline(model) {
  const {colorClass, label} = getModelStatus(model);
  return createElement(".headline", {id: "headline"},
    createElement("h1", "Model ", createUserText(model.version, ".code")),
    createBadge(colorClass, label),
    createElement("p.secondary", describePublication(model)));
}

function getModelStatus(model) {
  const liveBlends = model.rollouts
    .filter(rollout => rollout.state === "running")
    .map(({blend, agents}) => (agents === model.agents ? blend : `${blend} for ${pluralize(agents, "agent")}`));
  if (liveBlends.length) return {colorClass: "live", label: `Live at blend ${liveBlends.join(", ")}`};
  if (model.rollouts.some(({state}) => state === "completed")) return {colorClass: "positive", label: "Rolled out"};
  if (model.rollouts[0]?.state === "rolled back") return {colorClass: "negative", label: "Rolled back"};
  if (model.published_at == null) return {colorClass: "neutral", label: "Not published"};
  if (model.displaced_by) return {colorClass: "neutral", label: `Idle: ${model.displaced_by} runs in shadow instead`};
  if (model.gates.every(gate => gate.passed)) return {colorClass: "positive", label: "Ready to roll out"};
  return {colorClass: "neutral", label: "In shadow"};
}

function describePublication(model) {
  if (model.published_at == null) {
    return "Either a rank worker's default model, which stays in shadow, or a withdrawn model, which does not run";
  }
  const scope = model.owner == null ? formatModelScope(model) : createUserText(model.owner, ".code");
  return [`Published ${formatDateTime(model.published_at)}, for `, scope];
}

export function renderMetricTiles({total}, feedback) {
  const joinedFraction = Math.min(feedback.joined / feedback.received, 1);
  const tiles = [
    {
      title: "MRR gain over static",
      value: [formatSigned(getReliableValue(total.mrr_gain)), renderEstimateBadge(total.mrr_gain)],
      detail: formatInterval(total.mrr_gain, formatSigned),
    },
    {
      title: "Model MRR",
      value: formatDecimal(total.model_mrr),
      detail: `static ${formatDecimal(total.static_mrr)}`,
    },
    {
      title: "Rated sessions",
      value: formatCount(total.sessions),
      detail: feedback.received
        ? `${formatPercent(joinedFraction)} of all ratings joined`
        : "no feedback yet",
    },
    {
      title: "Same top result",
      value: formatPercent(total.same_top),
      detail: `rank correlation ${formatDecimal(total.rank_correlation, 2)}`,
    },
    {
      title: "Latency, p95",
      value: formatMilliseconds(total.latency_p95_ms),
      detail: `p50 ${formatMilliseconds(total.latency_p50_ms)}`,
    },
    {
      title: "Shadow requests",
      value: formatCount(total.requests),
      detail: total.requests ? `${formatPercent(total.fallback_rate)} fell back` : "none in this range",
    },
  ];
  return createTiles("tiles", tiles);
}

export function renderGates({gates}) {
  const passedCount = gates.filter(gate => gate.passed).length;
  const colorClass = passedCount === gates.length ? "positive" : "neutral";
  const badge = createBadge(colorClass, `${passedCount} of ${gates.length} pass`);
  return [
    createCardHeader("Gates", "All must pass before a rollout", badge),
    createElement("ul.gates", gates.map(renderGate)),
  ];
}

function renderGate(gate) {
  const {name, figure: summary, needs: requirement} = gate;
  const {colorClass, symbol, label} = getGateStatus(gate);
  const icon = createElement(`span.status-icon.${colorClass}`,
    {title: label, role: "img", "aria-label": label}, symbol);
  const description = createElement("div",
    createElement("b", GATE_LABELS[name] ?? name),
    gate.stand_in && createElement("span.secondary", " (substitute metric)"),
    createElement("p", summary),
    createElement("p.secondary", `requires ${requirement}`));
  return createElement("li", icon, description);
}

function getGateStatus(gate) {
  if (gate.passed) return {colorClass: "positive", symbol: "✓", label: "passed"};
  if (gate.waiting) return {colorClass: "neutral", symbol: "–", label: "waiting for data"};
  return {colorClass: "negative", symbol: "✕", label: "failed"};
}
