// Formats numbers, times and durations for display. Times are epoch seconds.

export const MISSING_VALUE = "–";
const MINUS_SIGN = "−";

export function formatDecimal(value, digitCount = 3) {
  if (value == null) return MISSING_VALUE;
  return value.toFixed(digitCount).replace("-", MINUS_SIGN);
}

export function formatSigned(value, digitCount = 3) {
  return (value > 0 ? "+" : "") + formatDecimal(value, digitCount);
}

/** Formats a fraction as a percentage, with one decimal digit if it is below 10%. */
export function formatPercent(fraction) {
  if (fraction == null) return MISSING_VALUE;
  const digitCount = Math.abs(fraction) < 0.1 ? 1 : 0;
  const percentage = Number((100 * fraction).toFixed(digitCount));
  return `${percentage}%`.replace("-", MINUS_SIGN);
}

export function formatMilliseconds(value) {
  if (value == null) return MISSING_VALUE;
  return `${Number(value.toPrecision(2))}\u00a0ms`;
}

/** Formats a rate with two significant digits, or as an integer if it is 10 or more. */
export function formatRate(value) {
  if (value == null) return MISSING_VALUE;
  return value < 10 ? String(Number(value.toPrecision(2))) : formatCount(Math.round(value));
}

export function formatCount(count) {
  return count?.toLocaleString("en-US") ?? MISSING_VALUE;
}

/** Formats `text` as the start of a sentence. */
export function capitalize(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

export function pluralize(count, noun) {
  return `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function formatTime(timestamp) {
  const options = {hour: "2-digit", minute: "2-digit", second: "2-digit"};
  return new Date(1000 * timestamp).toLocaleString("en-GB", options);
}

export function formatDateTime(timestamp, {hasSeconds = false} = {}) {
  const second = hasSeconds ? "2-digit" : undefined;
  const options = {day: "numeric", month: "short", hour: "2-digit", minute: "2-digit", second};
  return new Date(1000 * timestamp).toLocaleString("en-GB", options);
}

/** Formats a duration in at most two units. */
export function formatDuration(seconds) {
  if (seconds < 60) return `${Math.ceil(seconds)} s`;
  const minutes = Math.round(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (hours >= 24) return `${Math.floor(hours / 24)} d ${hours % 24} h`;
  return hours ? `${hours} h ${minutes % 60} min` : `${minutes} min`;
}

/** Formats the `agents` field of a model or a rollout, in which null means every agent. */
export function formatAgentCount(agentCount) {
  return agentCount == null ? "all agents" : pluralize(agentCount, "agent");
}

export function formatModelScope(model) {
  return model.published_at == null ? "not published" : formatAgentCount(model.agents);
}
