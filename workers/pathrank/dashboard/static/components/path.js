// Renders a path as nodes and labelled arrows.

import {createElement} from "../dom.js";
import {createUserText} from "./text.js";

/** `dominantEdgeIndex` is the index in `relations` of the edge to highlight, if any. */
export function renderPath({path, relations}, dominantEdgeIndex) {
  const hops = path.map((nodeId, nodeIndex) => {
    const edgeIndex = nodeIndex - 1;
    const edgeSelector = edgeIndex === dominantEdgeIndex ? "span.edge.dominant" : "span.edge";
    const incomingEdge = edgeIndex >= 0 && createElement(edgeSelector, createUserText(relations[edgeIndex]));
    const node = createUserText(nodeId, nodeIndex === path.length - 1 ? ".node.end" : ".node");
    return createElement("span.hop", incomingEdge, node);
  });
  return createElement(".path", hops);
}

export function renderDominantEdgeLegend() {
  return createElement("span.edge.dominant", "dominant edge");
}
