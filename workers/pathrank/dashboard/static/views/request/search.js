// Describes the extent of a search of the topics, and a search that found nothing.

import {createPlaceholder} from "../../components/card.js";
import {createLink, createUserText} from "../../components/text.js";
import {createElement} from "../../dom.js";
import {formatDateTime, formatTime} from "../../format.js";
import {buildRequestUrl} from "../../url.js";

export function describeSearchExtent({now, search}) {
  const partialExtent = search.since ? `back to ${formatDateTime(search.since)}` : "but only some of the latest";
  const extent = search.is_complete ? "as far back as Kafka retains them" : partialExtent;
  return `Searched the rankings at ${formatTime(now)}, ${extent}.`;
}

/** Offers the ids of `response` without their leading and trailing whitespace, if they have any. */
export function renderNotFound(title, response) {
  const ids = [response.agent_id, response.request_id ?? ""];
  const [agentId, requestId] = ids.map(id => id.trim());
  const suggestion = createLink(buildRequestUrl(agentId, requestId), createUserText(requestId || agentId, ".code"));
  const hasWhitespace = ids.some(id => id !== id.trim());
  return createElement(".card", createPlaceholder(
    createElement("b", title),
    describeSearchExtent(response),
    !response.search.is_complete && createElement("span.warning", "The search timed out, so the result is incomplete."),
    hasWhitespace && agentId
      ? ["An id starts or ends with whitespace. Did you mean ", suggestion, "?"]
      : "Ids must match exactly, and nothing is shown of a forgotten agent."));
}
