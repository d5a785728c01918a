// Explains one request, from the response of /api/request.

import {
  createCard, createCardHeader, createPlaceholder, createProperties, createScrollingList,
} from "../../components/card.js";
import {renderDominantEdgeLegend} from "../../components/path.js";
import {createLink, createModelLink, createUserText, joinParts} from "../../components/text.js";
import {createElement} from "../../dom.js";
import {formatCount, formatDateTime, formatMilliseconds, formatTime, pluralize} from "../../format.js";
import {buildAgentUrl, buildRequestUrl} from "../../url.js";
import {renderServingBadges} from "./recent.js";
import {renderRating, renderResultTable} from "./results.js";
import {renderNotFound} from "./search.js";

const STAT_LABELS = {
  pruned_by_floor: "Paths below the decay floor",
  muted: "Muted nodes",
  excluded: "Excluded nodes",
  too_long: "Paths with too many hops",
  over_bound: "Paths over the bound",
  ends_at_start: "Paths that end at their start",
  suspended_mutes: "Mutes suspended to reach the limit",
  similarity_rescaled: "Similarities rescaled",
};
const FILTER_REASON_LABELS = {
  exclude: "in exclude",
  exclude_features: "has an excluded feature",
  result_types: "not of a result type",
  below_limit: "below the limit",
  muted: "currently muted",
  disliked: "currently disliked",
  seen: "currently seen",
  unknown: "by the profile, which has changed since",
};

export function renderExplanation(response) {
  const {agent_id: agentId, request_id: requestId, ranking} = response;
  return createElement(".stack", {id: "explanation"},
    createElement(".heading",
      createElement("h1", "Request ", createUserText(requestId, ".code"), " of ", createUserText(agentId, ".code")),
      createElement("p", joinParts([
        createLink(buildRequestUrl(agentId), "Recent requests"), createLink(buildAgentUrl(agentId), "Profile"),
      ]))),
    ranking ? renderSections(response) : renderNotFound("This request was not found", response));
}

function renderSections(response) {
  const {ranking, models, incomplete_topics: incompleteTopics} = response;
  if (ranking.error) {
    const rejection = createElement("p.notice.negative", "The request was rejected: ", createUserText(ranking.error));
    return [rejection, renderSummary(response)];
  }
  const tableOptions = {constraints: ranking.constraints, namesModels: models.length > 1};
  const hasModelScores = ranking.related.some(result => result.explanation || result.models.length);
  return [
    incompleteTopics.length > 0 && createElement("p.notice.warning",
      `The search reached its limit in ${incompleteTopics.join(", ")}, so records of this request may be missing.`),
    renderSummary(response),
    createCard("related",
      createCardHeader("Served ranking", "score = relevance × affinity × freshness × dampening",
        hasModelScores && renderDominantEdgeLegend()),
      ranking.related.length ? renderResultTable(ranking.related, tableOptions) : createPlaceholder("No result")),
    createElement(".three-columns",
      renderModelOrders(response), renderFilteredNodes(response), renderFeedback(response)),
    ranking.primaries.length > 0 && createCard("primaries",
      createCardHeader("Primaries", "The request's roots, which no model ranks"),
      renderResultTable(ranking.primaries, tableOptions)),
  ];
}

function renderSummary({ranking, request}) {
  const controls = Object.entries(request?.controls ?? {}).map(([name, value]) => `${name} ${JSON.stringify(value)}`);
  const sizes = request && [["node", request.node_count], ["edge", request.edge_count], ["path", request.path_count]]
    .filter(([, count]) => count != null)
    .map(([noun, count]) => pluralize(count, noun));
  const listUserTexts = texts => texts.length > 0 && joinParts(texts.map(text => createUserText(text)));
  return createCard("summary", createProperties([
    ["Ranked at", formatDateTime(ranking.at, {hasSeconds: true})],
    ["Served", renderServingBadges(ranking)],
    ["Model", ranking.model && [createModelLink(ranking.model), ranking.blend && ` at blend ${ranking.blend}`]],
    ["Incumbent", ranking.incumbent && createModelLink(ranking.incumbent)],
    ["Query", request?.query ? createUserText(request.query) : null],
    ["Input", request ? joinParts([...sizes, request.transport]) : "its record was not found"],
    ["Controls", listUserTexts(controls)],
    ["Constraints", listUserTexts(ranking.constraints)],
    ["Session", ranking.session_id && createUserText(ranking.session_id)],
  ]));
}

function renderModelOrders({models, ranking}) {
  const servedRankById = new Map(ranking.related.map(({id, rank}) => [id, rank]));
  const renderRow = (nodeId, index) => createElement("li",
    createElement("span", createElement("b.rank", index + 1), createUserText(nodeId)),
    createElement("span.secondary",
      servedRankById.has(nodeId) ? `served #${servedRankById.get(nodeId)}` : "not served"));
  const sections = models.map(({model, fallback, order, latency_ms: latencyMs, candidate_count: candidateCount}) => [
    createElement("p.secondary", joinParts([
      model && createModelLink(model),
      pluralize(candidateCount, "candidate"),
      latencyMs != null && formatMilliseconds(latencyMs),
    ])),
    fallback
      ? createElement("p.warning", "The model did not score this request: ", createUserText(fallback))
      : createScrollingList("Model order", order.map(renderRow)),
  ]);
  return createCard("model-order",
    createCardHeader("Model's order", "As scored in shadow"),
    sections.length ? sections : createPlaceholder("No shadow record was found for this request"));
}

function renderFilteredNodes({filtered, ranking}) {
  const statRows = Object.entries(ranking.stats).filter(([, value]) => value).map(([name, value]) =>
    createElement("li",
      createElement("span", STAT_LABELS[name] ?? name),
      createElement("b", value === true ? "yes" : formatCount(value))));
  const nodeRows = (filtered?.nodes ?? []).map(({id, reason, detail}) => createElement("li",
    createUserText(id),
    createElement("span.secondary", FILTER_REASON_LABELS[reason] ?? reason, detail && [": ", createUserText(detail)])));
  const omittedCount = (filtered?.total ?? 0) - nodeRows.length;
  const rows = [...statRows, ...nodeRows];
  const placeholder = filtered ? "Nothing was filtered" : "Unknown, since the request's record was not found";
  return createCard("filtered",
    createCardHeader("Filtered", "“Currently” refers to the agent's present profile"),
    rows.length ? createScrollingList("Filtered nodes", rows) : createPlaceholder(placeholder),
    omittedCount > 0 && createElement("p.secondary", `and ${pluralize(omittedCount, "more node")}`));
}

function renderFeedback({feedback}) {
  const rows = feedback.map(({at: timestamp, form, item_id: itemId, type, rating, shown}) => createElement("li",
    createElement("div",
      shown ? `${pluralize(shown.length, "result")} shown` : createUserText(itemId ?? "no item"),
      createElement("p.secondary", joinParts([formatTime(timestamp), type ? createUserText(type) : `by ${form}`]))),
    renderRating(rating)));
  return createCard("feedback",
    createCardHeader("Feedback", "Ratings and events that name this request"),
    rows.length ? createScrollingList("Feedback", rows) : createPlaceholder("No feedback yet"));
}
