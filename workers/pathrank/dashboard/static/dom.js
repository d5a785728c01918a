// Builds Preact's virtual elements. Preact updates the DOM in place, so focus, selection and scroll positions survive
// a refresh. Strings become text nodes and are never parsed as HTML, so user-supplied text cannot inject markup.

import {h} from "./vendor/preact.js";

/**
 * Creates a virtual element. `selector` is a tag and its classes, such as "span.badge.live"; the default tag is div.
 * The other arguments are an optional object of attributes, and then the children. Null and boolean ones are skipped.
 */
export function createElement(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  return h(tag || "div", {class: classes.join(" ") || null, ...attributes}, ...children);
}
