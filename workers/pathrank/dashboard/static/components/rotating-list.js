// A list of recent items, whose rows are replaced as traffic arrives.

import {createElement} from "../dom.js";
import {Component, createRef, h} from "../vendor/preact.js";

class RotatingList extends Component {
  #container = createRef();
  #shownList;

  render({list}) {
    const container = this.#container.current;
    const selection = getSelection();
    const hasSelection = container && !selection.isCollapsed && selection.containsNode(container, true);
    const isPaused = Boolean(hasSelection || container?.querySelector(":focus-visible"));
    if (!isPaused) this.#shownList = list;
    return createElement("div", {ref: this.#container},
      this.#shownList,
      isPaused && createElement("p.secondary", "This list is paused while it has the focus or a selection."));
  }
}

/** Renders `list`, but keeps its rows while they contain the keyboard focus or a selection, and `key` is unchanged. */
export function createRotatingList(key, list) {
  return h(RotatingList, {key, list});
}
