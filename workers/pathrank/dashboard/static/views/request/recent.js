// Lists an agent's recent requests, from the response of /api/requests.

import {createTable} from "../../components/card.js";
import {createBadge, createLink, createUserText} from "../../components/text.js";
import {createElement} from "../../dom.js";
import {MISSING_VALUE, formatCount, formatDateTime} from "../../format.js";
import {buildAgentUrl, buildRequestUrl} from "../../url.js";
import {describeSearchExtent, renderNotFound} from "./search.js";

export function renderRecentRequests(response) {
  const {agent_id: agentId, requests} = response;
  const columns = [
    {
      title: "Request",
      classes: ".primary",
      renderCell: ({request_id: requestId, at: timestamp}) =>
        createLink(buildRequestUrl(agentId, requestId, timestamp), createUserText(requestId, ".code")),
    },
    {title: "Time", renderCell: request => formatDateTime(request.at, {hasSeconds: true})},
    {title: "Served", renderCell: renderServingBadges},
    {title: "Top result", renderCell: ({top_result: nodeId}) => (nodeId ? createUserText(nodeId) : MISSING_VALUE)},
    {title: "Results", classes: ".numeric", renderCell: request => formatCount(request.result_count)},
  ];
  return createElement(".stack", {id: "recent-requests"},
    createElement(".heading",
      createElement("h1", "Recent requests of ", createUserText(agentId, ".code")),
      createElement("p", createLink(buildAgentUrl(agentId), "Profile"))),
    requests.length
      ? createElement(".card",
        createTable(requests, {columns, getKey: request => `${request.at} ${request.request_id}`}),
        createElement("p.secondary", describeSearchExtent(response)))
      : renderNotFound("No request was found", response));
}

/** Shows how a ranking was served, and anything that degraded it. */
export function renderServingBadges({error, arm, group, personalised, fallback, partial}) {
  if (error) return createBadge("negative", "rejected");
  return createElement("span.badges",
    createBadge(arm === "static" ? "neutral" : "live", group ?? arm),
    !personalised && createBadge("warning", "unpersonalised"),
    fallback && createBadge("warning", `fallback: ${fallback}`),
    partial && createBadge("warning", "partial"));
}
