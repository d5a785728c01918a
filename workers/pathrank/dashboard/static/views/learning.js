// The learning view: the loop from training to the holdback, and then one model's comparison with the static scorer.

import {createCard, renderResult} from "../components/card.js";
import {createPoller} from "../components/poller.js";
import {createElement} from "../dom.js";
import {formatModelScope} from "../format.js";
import {TIME_RANGE_LABELS, buildModelUrl, buildUrl} from "../url.js";
import {renderCharts} from "./learning/charts.js";
import {renderLoop} from "./learning/loop.js";
import {renderHopCounts, renderPatterns, renderRankChanges} from "./learning/paths.js";
import {renderRollouts} from "./learning/rollout.js";
import {renderGates, renderHeadline, renderMetricTiles} from "./learning/summary.js";

const GUIDE_STEPS = [
  ["Rank", "Each request with paths is also ranked by a model, in shadow.", "pathrank send requests FILE"],
  ["Rate", "Feedback on served paths shows which order was better.", "pathrank send feedback FILE"],
  ["Train", "A model that you train runs in shadow once you publish it.", "pathrank train --out DIR"],
  ["Roll out", "Once it passes the gates, it is blended in step by step.", "pathrank rollout start"],
];

export function renderLearningView({range, model: version}) {
  const rangeLinks = Object.entries(TIME_RANGE_LABELS).map(([name, label]) =>
    createElement("a", {href: buildUrl({range: name}), "aria-current": name === range}, label));
  return [
    createElement(".heading",
      createElement("h1", "Learning loop"), createElement("nav.segments", {"aria-label": "Time range"}, rangeLinks)),
    createPoller({route: "learning", query: {range}}, result => renderResult(result, "The learning loop", renderLoop)),
    createPoller({route: "overview", query: {range, model: version}}, result => {
      if (!version && result.isCurrent) storeModelInUrl(result.data?.model);
      return renderResult(result, "The model comparison", overview => renderOverview(overview, version));
    }),
  ];
}

/** Selects `model` if it is published, so that a newer model does not replace it while the user watches it. */
function storeModelInUrl(model) {
  if (model?.published_at != null) location.replace(buildModelUrl(model.version));
}

function renderOverview({models, model, feedback}, selectedVersion) {
  if (!model) return renderGuide();
  const isSelectionKnown = models.some(({version}) => version === selectedVersion);
  return createElement(".stack", {id: "overview"},
    selectedVersion && !isSelectionKnown && createElement("p.notice.warning",
      "The model in this address is unknown or was deleted, so the leading model is shown."),
    createElement(".heading",
      renderHeadline(model), renderModelSelect(models, isSelectionKnown ? selectedVersion : model.version)),
    renderMetricTiles(model, feedback),
    createElement(".two-columns.wide-right",
      createCard("gates", renderGates(model)), createCard("rollout", renderRollouts(model))),
    createElement(".four-columns", {id: "charts"}, renderCharts(model)),
    createElement(".three-columns",
      createCard("winning", renderPatterns(model, "winning")),
      createCard("losing", renderPatterns(model, "losing")),
      createCard("hops", renderHopCounts(model))),
    createElement(".two-columns",
      createCard("promoted", renderRankChanges(model, "promoted")),
      createCard("demoted", renderRankChanges(model, "demoted"))));
}

function renderModelSelect(models, selectedVersion) {
  const options = models.map(model => createElement("option", {key: model.version, value: model.version},
    [model.version, formatModelScope(model), model.rollout?.state].filter(Boolean).join(" · ")));
  const handleChange = event => location.assign(buildModelUrl(event.target.value));
  return createElement("select", {"aria-label": "Model", value: selectedVersion, onChange: handleChange}, options);
}

function renderGuide() {
  const steps = GUIDE_STEPS.map(([title, description, command]) =>
    createElement("li", createElement("b", title), createElement("span", description), createElement("code", command)));
  return createCard("guide",
    createElement("div",
      createElement("h2", "No model has been seen in shadow yet"),
      createElement("p.secondary", "This page updates as traffic arrives.")),
    createElement("ol.four-columns", steps));
}
