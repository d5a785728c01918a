// The view that explains a request, or lists an agent's recent requests.

import {createCard, createPlaceholder, renderResult} from "../components/card.js";
import {createLookupForm} from "../components/form.js";
import {createPoller} from "../components/poller.js";
import {createUserText} from "../components/text.js";
import {createElement} from "../dom.js";
import {buildRequestUrl} from "../url.js";
import {Component, h} from "../vendor/preact.js";
import {renderExplanation} from "./request/explanation.js";
import {renderRecentRequests} from "./request/recent.js";

const SEARCH_TIMEOUT_MS = 30_000;

export function renderRequestView(parameters) {
  return h(RequestView, parameters);
}

class RequestView extends Component {
  // A search reads the topics, which is too expensive for a timer. Submitting the form again repeats it.
  state = {repeatCount: 0};

  render({agent: agentId, request: requestId, at: timestamp}, {repeatCount}) {
    const fields = [
      {name: "agent", label: "Agent id", value: agentId, isRequired: true},
      {name: "request", label: "Request id (optional)", value: requestId},
    ];
    const form = createLookupForm(fields, values => buildRequestUrl(values.agent, values.request),
      () => this.setState({repeatCount: repeatCount + 1}));
    if (!agentId) return [form, renderInstructions()];

    const {route, query, subject, renderData} = describeSearch(agentId, requestId, timestamp);
    const key = JSON.stringify([query, repeatCount]);
    const options = {route, query, key, intervalMs: null, timeoutMs: SEARCH_TIMEOUT_MS};
    return [form, createPoller(options, result => renderResult(result, subject, renderData))];
  }
}

function describeSearch(agentId, requestId, timestamp) {
  const agentName = createUserText(agentId, ".code");
  if (!requestId) {
    const subject = ["The list of requests of ", agentName];
    return {route: "requests", query: {agent: agentId}, subject, renderData: renderRecentRequests};
  }
  const subject = ["Request ", createUserText(requestId, ".code"), " of ", agentName];
  const query = {agent: agentId, id: requestId, at: timestamp};
  return {route: "request", query, subject, renderData: renderExplanation};
}

function renderInstructions() {
  return createCard("instructions", createPlaceholder(
    createElement("b", "Why did this result rank here?"),
    "Enter an agent id to list its recent requests, or add a request id to explain that ranking."));
}
