// Renders the learning loop, from the response of /api/learning: its four stages, the holdback and recent rollouts.

import {
  createCard, createCardHeader, createPlaceholder, createProperties, createScrollingList,
} from "../../components/card.js";
import {renderChart} from "../../components/chart.js";
import {formatInterval, getInterval, getReliableValue, renderEstimateBadge} from "../../components/estimate.js";
import {createBadge, createModelLink, createUserText, joinParts} from "../../components/text.js";
import {createElement} from "../../dom.js";
import {
  capitalize, formatAgentCount, formatCount, formatDateTime, formatDecimal, formatDuration, formatPercent, formatSigned,
  pluralize,
} from "../../format.js";
import {renderStateBadge} from "./rollout.js";

const COLOR_CLASS_BY_TRAINING_OUTCOME = {
  running: "live", published: "positive", failed: "negative", interrupted: "warning",
};

const formatGain = value => formatSigned(value, 2);

export function renderLoop(loop) {
  return createElement(".stack", {id: "loop"},
    createElement(".four-columns.stages",
      createCard("training", renderTraining(loop)),
      createCard("candidate", renderCandidate(loop)),
      createCard("live-test", renderLiveTest(loop)),
      createCard("incumbent", renderIncumbent(loop))),
    (loop.holdback || loop.rollouts.length > 0) && createElement(".two-columns",
      renderHoldbackChart(loop.holdback), createCard("rollouts", renderRecentRollouts(loop.rollouts))));
}

function renderTraining({training, now}) {
  const title = "Last training run";
  if (!training) {
    const hint = ["A train worker needs ", createElement("code", "training.scope"), " and enough rated requests."];
    return [createCardHeader(title), createPlaceholder(createElement("b", "None yet"), hint)];
  }
  const {outcome, started_at: startedAt, finished_at: finishedAt, data, metrics} = training;
  const holdoutMrr = metrics?.model_mrr != null && [
    `${formatDecimal(metrics.model_mrr, 2)}, static ${formatDecimal(metrics.static_mrr, 2)}`,
    createElement("p.secondary", `n = ${formatCount(data.held_out_requests)}`),
  ];
  const badge = createBadge(COLOR_CLASS_BY_TRAINING_OUTCOME[outcome] ?? "neutral", outcome.replaceAll("_", " "));
  return [
    createCardHeader(title, null, badge),
    createProperties([
      ["Started", formatDateTime(startedAt)],
      ["Duration", finishedAt && formatDuration(finishedAt - startedAt)],
      ["Running for", outcome === "running" && formatDuration(now - startedAt)],
      ["Scope", training.scope],
      ["Model", training.model && createModelLink(training.model)],
      ["Holdout MRR", holdoutMrr],
    ]),
    training.reason && createElement("p.secondary", capitalize(training.reason)),
  ];
}

function renderCandidate({candidate}) {
  const title = "Candidate";
  if (!candidate) {
    const hint = "The next published model runs in shadow until it passes the gates.";
    return [createCardHeader(title), createPlaceholder(createElement("b", "None"), hint)];
  }
  const {stage, trained_requests: trainedCount} = candidate;
  const badge = stage === "shadow" ? createBadge("neutral", "in shadow") : createBadge("live", "in live test");
  return [
    createCardHeader(title, null, badge),
    createProperties([
      ...listModelProperties(candidate),
      ["Published", formatDateTime(candidate.published_at)],
      ["Trained on", trainedCount == null ? null : pluralize(trainedCount, "request")],
    ]),
  ];
}

function renderLiveTest({live_test: test}) {
  const title = "Live test";
  if (!test) {
    const hint = "A rollout interleaves the candidate's results with the current ones.";
    return [createCardHeader(title), createPlaceholder(createElement("b", "None is running"), hint)];
  }
  return [
    createCardHeader(title, null, createBadge("live", `blend ${test.blend}`)),
    renderEstimate("Candidate's win rate", test.win_rate, formatPercent),
    createProperties([
      ["Won, lost", `${formatCount(test.wins)}, ${formatCount(test.losses)}`],
      ["Sessions", describeArmSizes(test, "control", "test")],
    ]),
  ];
}

function renderIncumbent({incumbent, holdback}) {
  const title = "Incumbent";
  if (!incumbent) {
    const hint = "It serves the traffic until a model completes its rollout.";
    return [createCardHeader(title), createPlaceholder(createElement("b", "The static scorer"), hint)];
  }
  return [
    createCardHeader(title, null, createBadge("positive", "serving")),
    holdback && renderEstimate("Reward gain over the holdback", holdback.total.reward_gain, formatGain),
    createProperties([...listModelProperties(incumbent), ["Since", formatDateTime(incumbent.completed_at)]]),
  ];
}

function listModelProperties({version, owner, agents}) {
  const scope = owner == null ? formatAgentCount(agents) : createUserText(owner, ".code");
  return [["Model", createModelLink(version)], ["For", scope]];
}

function renderEstimate(title, estimate, formatValue) {
  return createElement("div",
    createElement("h3", title),
    createElement("p.value", formatValue(getReliableValue(estimate)), renderEstimateBadge(estimate)),
    createElement("p.secondary", formatInterval(estimate, formatValue)));
}

function describeArmSizes({control_sessions: controlCount, treatment_sessions: treatmentCount}, control, treatment) {
  return `${formatCount(treatmentCount)} ${treatment}, ${formatCount(controlCount)} ${control}`;
}

function renderHoldbackChart(holdback) {
  const points = (holdback?.points ?? [])
    .map(([time, {reward_gain: gain, ...totals}]) => [time, {...totals, gain: gain.value, interval: getInterval(gain)}])
    .filter(([, {interval}]) => interval);
  const pauseNote = holdback?.is_paused ? ". Paused during the live test" : "";
  return renderChart(points, {
    title: "Gain over the holdback",
    subtitle: `Reward per session since completion, with its 95% interval${pauseNote}`,
    seriesList: [{label: "model − static", field: "gain", intervalField: "interval", colorClass: "model"}],
    formatValue: formatGain,
    suggestedMax: 0.2,
    describeSample: totals => `sessions: ${describeArmSizes(totals, "holdback", "model")}`,
    placeholder: holdback
      ? `Too few sessions for an interval: ${describeArmSizes(holdback.total, "holdback", "model")}`
      : "After a rollout completes, a few sessions stay static to measure the model's gain",
  });
}

function renderRecentRollouts(rollouts) {
  const rows = rollouts.map(rollout => createElement("li", {key: rollout.id},
    createElement("div",
      createElement("p", joinParts([
        createModelLink(rollout.model), formatAgentCount(rollout.agents), formatDateTime(rollout.at),
      ])),
      createElement("p.secondary", capitalize(rollout.reason))),
    renderStateBadge(rollout)));
  return [
    createCardHeader("Recent rollouts", "Of all models, with the reason for the latest decision"),
    createScrollingList("Recent rollouts", rows),
  ];
}
