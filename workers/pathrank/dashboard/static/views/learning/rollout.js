// Renders a model's live rollouts, or the last one that ended: steps, holdback, sequential tests and decisions.

import {createBar, createCardHeader, createPlaceholder} from "../../components/card.js";
import {createBadge, createUserText, joinParts} from "../../components/text.js";
import {createElement} from "../../dom.js";
import {
  capitalize, formatAgentCount, formatCount, formatDateTime, formatDecimal, formatPercent, pluralize,
} from "../../format.js";

const TEST_LABELS = {
  interleaving_gain: "Candidate wins more sessions",
  holdback_gain: "Model beats the holdback",
  no_gain: "No gain to prove",
  interleaving_loss: "Candidate loses more sessions",
  served_at_step: "Lower reward, this period",
  served_overall: "Lower reward, overall",
  pleased_sessions: "Fewer positive sessions",
};
const GAIN_TESTS = ["interleaving_gain", "holdback_gain"];
const LIVE_STATES = ["running", "completed"];
const COLOR_CLASS_BY_STATE = {running: "live", completed: "positive", "rolled back": "negative"};
const NO_ROLLOUT_MESSAGE = "This model changes no ranking. Once it is published and passes the gates, a rollout "
  + "interleaves its results with the current ones in some sessions, and raises the blend as evidence accumulates.";

export function renderRollouts(model) {
  const {rollouts} = model;
  if (!rollouts.length) {
    const isPublished = model.published_at != null;
    const nextCommand = isPublished ? `pathrank rollout start ${model.version}` : "pathrank model publish DIR";
    return [
      createCardHeader("Rollout", "None yet"),
      createPlaceholder(NO_ROLLOUT_MESSAGE, createElement("code", nextCommand)),
    ];
  }
  const shownRollouts = rollouts.filter((rollout, index) => index === 0 || LIVE_STATES.includes(rollout.state));
  const decisionRows = rollouts
    .flatMap(rollout => rollout.decisions.map(decision => ({rolloutId: rollout.id, ...decision})))
    .sort((first, second) => second.at - first.at)
    .map(decision => renderDecision(decision, {showRolloutId: rollouts.length > 1}));
  return [
    ...shownRollouts.flatMap(rollout => renderRollout(rollout, model.incumbents[rollout.id])),
    createElement("ul.decisions", {tabindex: 0, "aria-label": "Decisions"}, decisionRows),
  ];
}

/** `incumbents` lists the models that serve the control arm. It is undefined unless the rollout is running. */
function renderRollout(rollout, incumbents) {
  const details = [
    createUserText(rollout.id),
    formatAgentCount(rollout.agents),
    incumbents && `candidate ${rollout.model} against ${incumbents.length ? `incumbent ${incumbents}` : "static"}`,
    pluralize(rollout.blended_requests, "blended request"),
    rollout.fallbacks && `${formatPercent(rollout.fallbacks / rollout.blended_requests)} fell back`,
    rollout.sessions_in_both_arms && `${pluralize(rollout.sessions_in_both_arms, "session")} in both arms excluded`,
  ];
  return [
    createCardHeader("Rollout", joinParts(details), renderStateBadge(rollout)),
    createElement("ol.steps",
      rollout.steps.map(step => renderStep(step, rollout)), rollout.holdback && renderHoldback(rollout)),
    createElement("p.reason", capitalize(rollout.reason)),
    createElement("ul.tests", rollout.tests.map(renderSequentialTest)),
  ];
}

export function renderStateBadge(rollout) {
  return createBadge(getColorClass(rollout), rollout.state);
}

function getColorClass(rollout) {
  return COLOR_CLASS_BY_STATE[rollout.state] ?? "neutral";
}

function renderStep(step, rollout) {
  const heading = createElement("h3", `blend ${step.blend}`);
  if (!step.reached) return createElement("li.step-pending", heading, createElement("p.secondary", "not reached"));
  const isCurrent = !rollout.holdback && step === rollout.steps.findLast(({reached}) => reached);
  return createElement(`li.step-${isCurrent ? getColorClass(rollout) : "done"}`,
    heading,
    renderArms([
      {label: "control", colorClass: "static", sessionCount: step.static_sessions, value: step.static_mrr},
      {label: "test", colorClass: "model", sessionCount: step.blended_sessions, value: step.blended_mrr},
    ], "MRR"),
    createElement("p.secondary", `won ${formatCount(step.wins)}, lost ${formatCount(step.losses)}`));
}

function renderHoldback(rollout) {
  const {holdback_sessions: staticCount, holdback_reward: staticReward} = rollout.holdback;
  const {model_sessions: modelCount, model_reward: modelReward} = rollout.holdback;
  return createElement(`li.step-${getColorClass(rollout)}`,
    createElement("h3", "holdback"),
    renderArms([
      {label: "static", colorClass: "static", sessionCount: staticCount, value: staticReward},
      {label: "model", colorClass: "model", sessionCount: modelCount, value: modelReward},
    ], "reward"));
}

function renderArms(arms, metricName) {
  const rows = arms.map(({label, colorClass, sessionCount, value}) => [
    createElement("span", createElement(`i.${colorClass}`), label),
    createElement("b", formatDecimal(sessionCount ? value : null, 2)),
    createElement("span.secondary", formatCount(sessionCount)),
  ]);
  const headings = ["", metricName, "n"].map(heading => createElement("span.secondary", heading));
  return createElement(".arms", headings, rows);
}

function renderSequentialTest({name, figure: summary, evidence: eValue, threshold, decided}) {
  // An e-value grows multiplicatively, so its progress toward the threshold is shown on a logarithmic scale.
  const progress = Math.log(Math.max(eValue, 1)) / Math.log(threshold);
  let status = `${formatDecimal(eValue, 1)} of ${Math.round(threshold)}`;
  if (decided) status = "significant";
  else if (progress >= 1) status = "few sessions";
  return createElement("li", {title: summary},
    createElement("span", TEST_LABELS[name] ?? name),
    createBar(progress, GAIN_TESTS.includes(name) ? ".positive" : ".negative"),
    createElement("span.secondary", status));
}

function renderDecision({rolloutId, action, blend, reason, at: timestamp}, {showRolloutId}) {
  const preposition = action === "step" ? "to" : "at";
  const description = blend && action !== "complete" ? `${action} ${preposition} ${blend}` : action;
  return createElement("li", {key: `${rolloutId} ${timestamp}`},
    createElement("time.secondary", formatDateTime(timestamp)),
    createElement(action === "rollback" ? "b.negative" : "b", description),
    createElement("span", showRolloutId && createElement("span.secondary", `${rolloutId} · `), reason));
}
