// Inline elements: user-supplied text, links and badges.

import {createElement} from "../dom.js";
import {buildModelUrl} from "../url.js";

/**
 * Shows user-supplied text in full, with a visible marker on leading and trailing whitespace.
 * `bdi` stops direction marks in `text` from affecting the adjacent text.
 */
export function createUserText(text, classes = "") {
  const leadingSpace = text.slice(0, text.length - text.trimStart().length);
  const trailingSpace = text.slice(leadingSpace.length + text.trim().length);
  const markWhitespace = space => [...space].map(character => createElement("span.whitespace", character));
  return createElement(`bdi.user-text${classes}`,
    markWhitespace(leadingSpace), text.trim(), markWhitespace(trailingSpace));
}

export function createLink(url, ...children) {
  return createElement("a", {href: url}, ...children);
}

export function createModelLink(version) {
  return createLink(buildModelUrl(version), createUserText(version, ".code"));
}

export function createBadge(colorClass, label) {
  return createElement(`span.badge.${colorClass}`, label);
}

/** Joins the truthy elements of `parts` with a separator. */
export function joinParts(parts) {
  return parts.filter(Boolean).map((part, index) => [index > 0 && " · ", part]);
}
