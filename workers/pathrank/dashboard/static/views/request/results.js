// The table of a ranking's results: each one's path, score parts, model rank and rating.

import {createTable} from "../../components/card.js";
import {renderPath} from "../../components/path.js";
import {createBadge, createUserText, joinParts} from "../../components/text.js";
import {createElement} from "../../dom.js";
import {MISSING_VALUE, formatDecimal, formatSigned} from "../../format.js";

/** `constraints` lists the ids of the ranking's constraints. `namesModels` is true if several models scored it. */
export function renderResultTable(results, {constraints, namesModels}) {
  const hasModelRanks = results.some(({models}) => models.length);
  const columns = [
    {title: "Result", classes: ".primary", renderCell: result => renderResultPath(result, constraints)},
    {title: "Score", classes: ".numeric", renderCell: renderScore},
    {title: "Relevance", classes: ".numeric", renderCell: ({parts}) => formatDecimal(parts.relevance)},
    ...[["Affinity", "affinity"], ["Freshness", "freshness"], ["Dampening", "dampening"]].map(([title, name]) =>
      ({title, classes: ".numeric", renderCell: ({parts}) => renderFactor(parts[name])})),
    hasModelRanks && {title: "Model's rank", classes: ".wide", renderCell: row => renderModelRanks(row, namesModels)},
    {title: "Rating", classes: ".numeric", renderCell: ({rating}) => renderRating(rating)},
  ];
  return createTable(results, {columns: columns.filter(Boolean), getKey: ({id}) => id});
}

export function renderRating(rating) {
  if (rating == null) return createElement("span.neutral", MISSING_VALUE);
  return createBadge(["negative", "neutral", "positive"][Math.sign(rating) + 1], formatSigned(rating, 1));
}

function renderResultPath(result, constraints) {
  const {id, rank, parts, team, explanation, models, shown_rank: shownRank} = result;
  const samePathScore = models.find(model => hasSamePath(model, result));
  const details = joinParts([
    parts.similarity == null ? "no similarity" : `similarity ${formatDecimal(parts.similarity, 2)}`,
    `structure ${formatDecimal(parts.structure, 2)}`,
    `decay ${formatDecimal(parts.decay, 2)}`,
    team && createElement("b", `${team} team`),
    constraints.includes(id) && createElement("b.warning", "constraint"),
    shownRank != null && shownRank !== rank && `shown at #${shownRank}`,
  ]);
  return createElement(".result",
    createElement("b.rank", rank),
    createElement("div",
      renderPath(result, explanation?.dominant_edge ?? samePathScore?.dominant_edge?.index),
      createElement("p.secondary", details)));
}

function renderScore({score, static_score: staticScore}) {
  return [
    createElement("b", formatDecimal(score)),
    score !== staticScore && createElement("p.secondary", `static ${formatDecimal(staticScore)}`),
  ];
}

/** A factor that changes the score is emphasized. */
function renderFactor(factor) {
  const text = formatDecimal(factor, 2);
  if (text === "1.00") return createElement("span.neutral", `×${text}`);
  return createElement(factor > 1 ? "b.positive" : "b.negative", `×${text}`);
}

function renderModelRanks(result, namesModels) {
  if (!result.models.length) return createElement("span.neutral", MISSING_VALUE);
  return result.models.map(model => createElement("div",
    createElement("p",
      createElement("b.model", `#${model.rank}`),
      createElement("span.secondary", " ", joinParts([
        `static #${model.static_rank}`,
        `score ${formatDecimal(model.score, 2)}`,
        namesModels && createUserText(model.model, ".code"),
      ]))),
    createElement("p.secondary", `top feature ${model.dominant_feature}`),
    // The model can prefer another path to the same node.
    !hasSamePath(model, result) && renderPath(model, model.dominant_edge?.index)));
}

function hasSamePath(first, second) {
  return JSON.stringify([first.path, first.relations]) === JSON.stringify([second.path, second.relations]);
}
