// Renders how a model's ranking differs from the static one: by relation pattern, by hop count, and for single paths.

import {createBar, createCardHeader, createPlaceholder} from "../../components/card.js";
import {formatInterval, getEstimateColorClass} from "../../components/estimate.js";
import {renderDominantEdgeLegend, renderPath} from "../../components/path.js";
import {createRotatingList} from "../../components/rotating-list.js";
import {createLink, createUserText, joinParts} from "../../components/text.js";
import {createElement} from "../../dom.js";
import {formatCount, formatDateTime, formatDecimal, formatPercent, pluralize} from "../../format.js";
import {buildAgentUrl, buildRequestUrl} from "../../url.js";

const NO_FEEDBACK_MESSAGE = "No feedback in this range";
const PATTERN_HEADINGS = {
  winning: {title: "Winning patterns", subtitle: "The model ranks these better than static"},
  losing: {title: "Losing patterns", subtitle: "The model ranks these worse than static"},
};

/** `outcome` is "winning" or "losing". */
export function renderPatterns(model, outcome) {
  const rows = model[`${outcome}_patterns`].map(([relations, summary]) => renderPatternRow(relations, summary));
  const {title, subtitle} = PATTERN_HEADINGS[outcome];
  if (!rows.length) {
    const message = model.sampled_sessions ? "None in this range" : NO_FEEDBACK_MESSAGE;
    return [createCardHeader(title, subtitle), createPlaceholder(message)];
  }
  const legend = createElement("span.secondary", "won · lost");
  const note = renderSampleNote(model, "; gray is inconclusive");
  return [createCardHeader(title, subtitle, legend), createElement("ul.patterns", rows), note];
}

function renderPatternRow(relations, {wins, losses, win_rate: estimate}) {
  const pattern = relations.map((relation, index) => [
    index > 0 && createElement("span.secondary", "›"),
    createUserText(relation, ".relation"),
  ]);
  const winRate = createElement(".win-rate", {title: formatInterval(estimate, formatPercent)},
    createElement("span", formatCount(wins)),
    createBar(estimate.value, `.${getEstimateColorClass(estimate)}`),
    createElement("span", formatCount(losses)));
  return createElement("li", {key: JSON.stringify(relations)}, createElement(".pattern", pattern), winRate);
}

export function renderHopCounts(model) {
  const title = "By hop count";
  const subtitle = "MRR of positively rated paths";
  const rows = Object.entries(model.hops).map(([hopCount, summary]) => renderHopCountRow(Number(hopCount), summary));
  if (!rows.length) return [createCardHeader(title, subtitle), createPlaceholder(NO_FEEDBACK_MESSAGE)];
  const legend = createElement(".legend",
    createElement("span", createElement("i.static"), "static"),
    createElement("span", createElement("i.model"), "model"));
  return [createCardHeader(title, subtitle, legend), createElement("ul.hops", rows), renderSampleNote(model)];
}

function renderHopCountRow(hopCount, summary) {
  const label = createElement("div",
    createElement("b", pluralize(hopCount, "hop")),
    createElement("p.secondary", `${formatCount(summary.wins)} won, ${formatCount(summary.losses)} lost`));
  const bars = createElement("div",
    renderMrrBar(summary.static_mrr, ".static"),
    renderMrrBar(summary.model_mrr, ".model"));
  return createElement("li", {key: hopCount}, label, bars);
}

function renderMrrBar(mrr, colorClass) {
  return createElement("p", createBar(mrr ?? 0, colorClass), createElement("span", formatDecimal(mrr, 2)));
}

/** Names the sessions behind the patterns and the hop counts, which are a sample if the range has too many. */
function renderSampleNote({sample, sampled_sessions: sessionCount}, suffix) {
  const period = sample.is_truncated ? `since ${formatDateTime(sample.since)}` : "in this range";
  return createElement("p.secondary.footnote", `From ${pluralize(sessionCount, "rated session")} ${period}`, suffix);
}

/** `direction` is "promoted" or "demoted". */
export function renderRankChanges(model, direction) {
  const isPromoted = direction === "promoted";
  const title = isPromoted ? "Promoted paths" : "Demoted paths";
  const subtitle = "Static rank → model rank, in the latest requests, whatever the range";
  const rows = model[direction].map(change => renderRankChangeRow(change, isPromoted));
  const list = rows.length
    ? createElement("ul.rank-changes", rows)
    : createPlaceholder("The model has not reordered a recent request");
  return [
    createCardHeader(title, subtitle, rows.length > 0 && renderDominantEdgeLegend()),
    createRotatingList(model.version, list),
  ];
}

function renderRankChangeRow(change, isPromoted) {
  const {agent_id: agentId, request_id: requestId, explanation} = change;
  const colorClass = isPromoted ? "positive" : "negative";
  const ranks = createElement(`span.rank-change.${colorClass}`, `#${change.static_rank} → #${change.model_rank}`);
  const details = createElement("p.secondary", joinParts([
    `score ${formatDecimal(change.score, 2)}, top feature ${explanation.dominant_feature}`,
    createLink(buildAgentUrl(agentId), createUserText(agentId)),
    createLink(buildRequestUrl(agentId, requestId), "Explain"),
  ]));
  return createElement("li", {key: JSON.stringify([agentId, requestId, change.path, change.relations])},
    ranks, createElement("div", renderPath(change, explanation.dominant_edge), details));
}
