// The state of the view, which is kept in the URL fragment so that it can be reloaded and shared.
// Browsers do not send the fragment to the server.

export const TIME_RANGE_LABELS = {"15m": "15 min", "24h": "24 h", "14d": "14 days"};
const FIRST_PAGES = {positive_offset: "", negative_offset: "", mutes_offset: ""};
// These describe a lookup of one agent. `at` is the time of `request`, which shortens the search for it.
const EMPTY_LOOKUP = {agent: "", request: "", at: "", search: "", ...FIRST_PAGES};
const DEFAULT_PARAMETERS = {view: "health", range: "15m", model: "", ...EMPTY_LOOKUP};

/** Returns every parameter of DEFAULT_PARAMETERS, as a string. */
export function readParameters() {
  const fragment = new URLSearchParams(location.hash.slice(1));
  const entries = Object.entries(DEFAULT_PARAMETERS).map(([name, value]) => [name, fragment.get(name) ?? value]);
  const parameters = Object.fromEntries(entries);
  if (!Object.hasOwn(TIME_RANGE_LABELS, parameters.range)) parameters.range = DEFAULT_PARAMETERS.range;
  return parameters;
}

/** Returns the URL of the current view with the parameters in `changes` replaced. Default values are omitted. */
export function buildUrl(changes) {
  const entries = Object.entries({...readParameters(), ...changes});
  return `#${new URLSearchParams(entries.filter(([name, value]) => String(value) !== DEFAULT_PARAMETERS[name]))}`;
}

export function buildAgentUrl(agentId, search = "") {
  return buildUrl({...EMPTY_LOOKUP, view: "agent", agent: agentId, search});
}

/** Without a `requestId`, the URL shows the agent's recent requests. */
export function buildRequestUrl(agentId, requestId = "", timestamp = "") {
  return buildUrl({...EMPTY_LOOKUP, view: "request", agent: agentId, request: requestId, at: timestamp});
}

export function buildModelUrl(version) {
  return buildUrl({view: "learning", model: version});
}
