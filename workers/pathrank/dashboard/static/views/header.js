// The header of every view: the navigation, and the system's status with its cause and the time of the last update.

import {createLink} from "../components/text.js";
import {createElement} from "../dom.js";
import {formatTime} from "../format.js";
import {buildUrl} from "../url.js";

const APPEARANCE_BY_STATUS = {
  ok: {colorClass: "positive", label: "Healthy"},
  starting: {colorClass: "neutral", label: "Starting"},
  degraded: {colorClass: "warning", label: "Degraded"},
  critical: {colorClass: "negative", label: "Critical"},
};

/** `health` is the poller's result for /api/health. */
export function renderHeader({views, currentView, health, onSignOut}) {
  const links = views.map(view => createElement("a",
    {href: buildUrl({view: view.name}), "aria-current": view === currentView ? "page" : null}, view.label));
  const {colorClass, label, cause} = describeStatus(health);
  const updatedAt = health.data?.updated_at;
  return createElement("header",
    renderBrand(),
    createElement("nav", {"aria-label": "Views"}, links),
    createElement(".status",
      // The time is outside the live region, which a screen reader would otherwise announce at every refresh.
      createElement(`p.${colorClass}`, {role: "status"}, createLink(buildUrl({view: "health"}),
        createElement("i"), createElement("b", label), cause && `: ${cause}`)),
      updatedAt && createElement("time.secondary", `Updated ${formatTime(updatedAt)}`)),
    createElement("button.link", {onClick: onSignOut}, "Sign out"));
}

export function renderBrand() {
  return createElement(".brand", createElement("img", {src: "icon.svg", alt: "", width: 26, height: 26}), "pathrank");
}

export function getStatusAppearance(status) {
  return APPEARANCE_BY_STATUS[status];
}

function describeStatus({data, error}) {
  if (error) return {colorClass: "negative", label: "Unreachable", cause: error.message};
  if (!data) return {colorClass: "neutral", label: "Connecting"};
  const [firstCause, ...otherCauses] = data.causes;
  const suffix = otherCauses.length ? ` (and ${otherCauses.length} more)` : "";
  return {...getStatusAppearance(data.status), cause: firstCause && firstCause.message + suffix};
}
