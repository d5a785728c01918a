// The view of one agent: its positive and negative interests, and its mutes.

import {createBar, createCard, createCardHeader, createPlaceholder, renderResult} from "../components/card.js";
import {createLookupForm} from "../components/form.js";
import {createPoller} from "../components/poller.js";
import {createBadge, createLink, createUserText} from "../components/text.js";
import {createElement} from "../dom.js";
import {formatCount, formatDateTime, formatDuration, formatSigned, pluralize} from "../format.js";
import {buildAgentUrl, buildRequestUrl, buildUrl} from "../url.js";

const PAGE_SIZE = 15;
const INCOMPLETE_STATE_WARNING = "This may be incomplete: no ingest worker is running, or it is still catching up.";

export function renderAgentView({agent: agentId, search, positive_offset, negative_offset, mutes_offset}) {
  const fields = [
    {name: "agent", label: "Agent id", value: agentId, isRequired: true},
    {name: "search", label: "Features containing (optional)", value: search},
  ];
  const query = {id: agentId, search, limit: PAGE_SIZE, positive_offset, negative_offset, mutes_offset};
  const subject = ["The profile of ", createUserText(agentId, ".code")];
  return [
    createLookupForm(fields, values => buildAgentUrl(values.agent, values.search)),
    agentId
      ? createPoller({route: "agent", query, key: agentId}, result => renderResult(result, subject, renderProfile))
      : createCard("profile", createPlaceholder(
        createElement("b", "Look up an agent"),
        "Enter the agent_id of its messages to see what it likes and dislikes, and which features are muted.")),
  ];
}

function renderProfile(profile) {
  const {agent_id: agentId, whole: isStateComplete, is_known: isKnown} = profile;
  return createElement(".stack", {id: "profile"},
    createElement(".heading",
      createElement("h1", "Agent ", createUserText(agentId, ".code")),
      createElement("p", createLink(buildRequestUrl(agentId), "Recent requests"))),
    !isStateComplete && createElement("p.notice.warning", INCOMPLETE_STATE_WARNING),
    isKnown ? renderFeatureLists(profile) : renderUnknownAgent(profile));
}

function renderUnknownAgent({agent_id: agentId, suggestion}) {
  return createElement(".card", createPlaceholder(
    createElement("b", "No profile is stored for ", createUserText(agentId, ".code")),
    suggestion
      ? ["Did you mean ", createLink(buildAgentUrl(suggestion), createUserText(suggestion, ".code")), "?"]
      : "Ids must match exactly. An agent has a profile from its first event until it is forgotten."));
}

function renderFeatureLists(profile) {
  const {positive, negative, muted_features: mutes, search, now} = profile;
  // The scale comes from the agent's strongest weight, so that bars can be compared across lists and pages.
  const maxMagnitude = Math.max(...profile.weights.map(([, weight]) => Math.abs(weight)));
  const renderInterest = ({feature, weight}) => createElement("li", {key: feature},
    createUserText(feature),
    createBar(Math.abs(weight) / maxMagnitude, weight > 0 ? ".positive" : ".negative"),
    createElement("span.numeric", formatSigned(weight, 2)));
  const lists = [
    {name: "positive", page: positive, title: "Positive interests", subtitle: "These raise a node's score",
      placeholder: "No positive interest", renderRow: renderInterest},
    {name: "negative", page: negative, title: "Negative interests", subtitle: "These lower a node's score",
      placeholder: "No negative interest", renderRow: renderInterest},
    {name: "mutes", page: mutes, title: "Mutes", subtitle: "Matching nodes are left out",
      placeholder: "Nothing is muted", renderRow: mute => renderMute(mute, now)},
  ];
  return createElement(".three-columns", lists.map(list => renderPagedList(list, search)));
}

function renderMute({feature, source, until: expiryTime, is_item: isItem}, now) {
  const detail = expiryTime == null
    ? "until it is unmuted"
    : `${formatDuration(expiryTime - now)} left, until ${formatDateTime(expiryTime)}`;
  return createElement("li", {key: `${isItem} ${feature}`},
    createElement("div", createUserText(feature), createElement("p.secondary", isItem && "an item, ", detail)),
    createBadge(source === "explicit" ? "live" : "neutral", source));
}

/** `page` is {total, offset, items}, and the URL parameter of its offset starts with `name`. */
function renderPagedList({name, page, title, subtitle, placeholder, renderRow}, search) {
  const {total, offset, items} = page;
  const emptyMessage = search ? ["No feature contains ", createUserText(search, ".code")] : placeholder;
  const createPageLink = (label, targetOffset) =>
    createLink(buildUrl({[`${name}_offset`]: Math.max(targetOffset, 0) || ""}), label);
  const lastIndex = offset + items.length;
  const range = items.length ? `${formatCount(offset + 1)}–${formatCount(lastIndex)} of ` : "";
  return createCard(name,
    createCardHeader(title, subtitle, createBadge("neutral", formatCount(total))),
    total ? createElement("ul.features", items.map(renderRow)) : createPlaceholder(emptyMessage),
    items.length < total && createElement("nav.pager", {"aria-label": `Pages of ${title}`},
      createElement("span.secondary", range, pluralize(total, "feature")),
      offset > 0 && createPageLink("Previous", Math.min(offset, total) - PAGE_SIZE),
      lastIndex < total && createPageLink("Next", lastIndex)));
}
