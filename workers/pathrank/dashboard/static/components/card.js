// Block elements that all views share: cards, tiles, bars, tables and the states of loading data.

import {createElement} from "../dom.js";
import {formatTime} from "../format.js";

export function createCard(id, ...children) {
  return createElement("section.card", {id}, ...children);
}

/** `trailingElement` appears to the right of the title. */
export function createCardHeader(title, subtitle, trailingElement) {
  const titles = createElement("div", createElement("h2", title), subtitle && createElement("p.secondary", subtitle));
  return createElement(".card-header", titles, trailingElement);
}

/** Creates the message that a card shows when it has no data. */
export function createPlaceholder(...children) {
  return createElement(".placeholder", children.map(child => child && createElement("p", child)));
}

/** Creates a row of metrics, each of which is {title, value, detail}. */
export function createTiles(id, tiles) {
  return createElement(".tiles", {id}, tiles.map(({title, value, detail}) => createElement(".card.tile",
    createElement("h3", title), createElement("p.value", value), createElement("p.secondary", detail))));
}

/** Creates a list that scrolls, also by keyboard, if it has many rows. */
export function createScrollingList(label, rows) {
  return createElement("ul.rows.scrolling", {tabindex: 0, "aria-label": label}, rows);
}

/** Creates a list of labelled values from [label, value] pairs. Pairs with a null or false value are omitted. */
export function createProperties(pairs) {
  const rows = pairs
    .filter(([, value]) => value != null && value !== false)
    .map(([label, value]) => createElement("div", createElement("dt", label), createElement("dd", value)));
  return createElement("dl", rows);
}

/** Creates a horizontal bar that is filled to `fraction`, clamped to [0, 1]. */
export function createBar(fraction, classes = "") {
  const width = `${100 * Math.min(Math.max(fraction, 0), 1)}%`;
  return createElement("span.bar", createElement(`span.fill${classes}`, {style: {width}}));
}

/**
 * Creates a table with one row for each of `items`. A column is {title, renderCell(item), classes}, where `classes`
 * is a selector such as ".numeric". On a narrow screen each row becomes a grid of cells that are labelled with their
 * column's title; a ".wide" cell spans that grid, and a ".primary" one also has no label.
 */
export function createTable(items, {columns, getKey}) {
  const getClasses = ({classes = ""}) => classes;
  const headings = columns.map(column => createElement(`th${getClasses(column)}`, {scope: "col"}, column.title));
  const rows = items.map(item => createElement("tr", {key: getKey(item)}, columns.map(column =>
    createElement(`td${getClasses(column)}`, {"data-label": column.title}, column.renderCell(item)))));
  return createElement("table", createElement("thead", createElement("tr", headings)), createElement("tbody", rows));
}

/** Renders a poller's result: `renderData(data)`, below a notice if it is loading, has failed or is out of date. */
export function renderResult({data, error}, subject, renderData) {
  const failure = data ? [" has not been updated since ", formatTime(data.now)] : " could not be loaded";
  return [
    error && createElement("p.notice.negative", {role: "alert"}, subject, failure, `: ${error.message}.`),
    !data && !error && createElement(".card", {"aria-busy": true}, createPlaceholder("Loading…")),
    data && renderData(data),
  ];
}
