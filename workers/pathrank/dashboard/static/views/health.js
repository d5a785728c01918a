// The health view: current problems, traffic, the workers of each role, and dead letters.

import {
  createCard, createCardHeader, createPlaceholder, createTable, createTiles, renderResult,
} from "../components/card.js";
import {renderChart} from "../components/chart.js";
import {createBadge, createUserText, joinParts} from "../components/text.js";
import {createElement} from "../dom.js";
import {
  capitalize, formatCount, formatDuration, formatMilliseconds, formatPercent, formatRate, formatTime, pluralize,
} from "../format.js";
import {getStatusAppearance} from "./header.js";

const BADGE_BY_ROLE_STATE = {
  ok: ["positive", "ok"],
  degraded: ["warning", "degraded"],
  down: ["negative", "down"],
  absent: ["neutral", "not running"],
  unknown: ["neutral", "unknown"],
};
const NO_REDIS_MESSAGE = "Not measured while Redis is unavailable";

/** `result` is the poller's result for /api/health. */
export function renderHealthView(result) {
  return renderResult(result, "The health report", health => [
    health.causes.length > 0 && renderCauses(health.causes),
    createElement(".heading",
      createElement("h1", "Traffic"),
      createElement("p.secondary", "Tiles cover the last minute, and charts the last 15 minutes")),
    renderTrafficTiles(health.traffic ?? {}),
    createElement(".three-columns", {id: "traffic-charts"}, renderTrafficCharts(health)),
    createElement(".two-columns.wide-left", renderRoles(health.roles), renderDeadLetters(health.dead_letters)),
  ]);
}

function renderCauses(causes) {
  const rows = causes.map(({component, severity, message}) => createElement("li",
    createBadge(getStatusAppearance(severity).colorClass, severity),
    createElement("b", component),
    createElement("span", capitalize(message))));
  return createCard("causes", createCardHeader(pluralize(causes.length, "problem")), createElement("ul.causes", rows));
}

function renderTrafficTiles(traffic) {
  const renderRate = rate => [formatRate(rate), rate != null && createElement("span.unit", "/s")];
  const unpersonalisedCounts = Object.entries(traffic.unpersonalised ?? {})
    .map(([reason, count]) => `${reason} ${formatCount(count)}`);
  const failedCount = traffic.requests == null ? null : traffic.expired_requests + traffic.http_server_errors;
  return createTiles("traffic", [
    {
      title: "Requests",
      value: renderRate(traffic.requests_per_second),
      detail: `over HTTP ${formatRate(traffic.http_requests_per_second)}/s`,
    },
    {
      title: "Events",
      value: renderRate(traffic.events_per_second),
      detail: `feedback ${formatRate(traffic.feedback_per_second)}/s`,
    },
    {
      title: "Latency, p95",
      value: formatMilliseconds(traffic.latency_p95_ms),
      detail: `p50 ${formatMilliseconds(traffic.latency_p50_ms)}, p99 ${formatMilliseconds(traffic.latency_p99_ms)}`,
    },
    {
      title: "Unpersonalised",
      value: formatPercent(traffic.unpersonalised_share),
      detail: joinParts([`of ${pluralize(traffic.requests, "ranking")}`, ...unpersonalisedCounts]),
    },
    {
      title: "Failed requests",
      value: formatCount(failedCount),
      detail: `expired ${formatCount(traffic.expired_requests)}, HTTP 5xx ${formatCount(traffic.http_server_errors)}`,
    },
  ]);
}

function renderTrafficCharts({points, traffic}) {
  const placeholder = traffic ? "No traffic in the last 15 minutes" : NO_REDIS_MESSAGE;
  // The charts start at the first traffic, so that a young system's points are not squeezed against the right edge.
  const firstIndex = points.findIndex(([, point]) =>
    point.requests || point.events_per_second || point.feedback_per_second);
  const shownPoints = firstIndex < 0 ? [] : points.slice(firstIndex);
  const describeSample = ({requests}) => pluralize(requests, "request");
  const chartOptions = [
    {
      title: "Rates",
      subtitle: "Messages per second",
      seriesList: [
        {label: "requests", field: "requests_per_second", colorClass: "model"},
        {label: "events", field: "events_per_second", colorClass: "accent"},
        {label: "feedback", field: "feedback_per_second", colorClass: "static"},
      ],
      formatValue: formatRate,
      suggestedMax: 1,
    },
    {
      title: "Latency",
      subtitle: "Time to rank a request",
      seriesList: [
        {label: "p50", field: "latency_p50_ms", colorClass: "accent"},
        {label: "p95", field: "latency_p95_ms", colorClass: "model"},
      ],
      formatValue: formatMilliseconds,
      suggestedMax: 2,
      describeSample,
    },
    {
      title: "Unpersonalised rankings",
      subtitle: "Ranked without a profile",
      seriesList: [{label: "share", field: "unpersonalised_share", colorClass: "model"}],
      formatValue: formatPercent,
      suggestedMax: 0.04,
      describeSample,
    },
  ];
  return chartOptions.map(options => renderChart(shownPoints, {...options, placeholder}));
}

function renderRoles(roles) {
  const columns = [
    {title: "Role", renderCell: ({role}) => createElement("b", role)},
    {title: "State", renderCell: ({state}) => createBadge(...BADGE_BY_ROLE_STATE[state])},
    {
      title: "Workers",
      classes: ".wide",
      renderCell: ({workers}) => (workers.length ? workers.map(renderWorker) : "none"),
    },
    {title: "Consumer lag", classes: ".numeric", renderCell: renderLag},
  ];
  return createCard("roles",
    createCardHeader("Workers", "Lag is the number of records that a role has not processed yet"),
    createTable(roles, {columns, getKey: ({role}) => role}));
}

function renderWorker({name, seen_at: seenAt, is_responsive: isResponsive, problems}) {
  const notes = isResponsive ? problems : [`last seen ${formatTime(seenAt)}`];
  return createElement("p", {key: name},
    createUserText(name, ".code"), notes.map(note => createElement("span.negative", ` ${note}`)));
}

function renderLag({lag, lag_by_topic: lagByTopic}) {
  const topicLags = Object.entries(lagByTopic)
    .filter(([, topicLag]) => topicLag > 0)
    .map(([topic, topicLag]) => `${topic} ${formatCount(topicLag)}`);
  return createElement(".lag",
    createElement("b", formatCount(lag)), createElement("span.secondary", topicLags.join(", ")));
}

function renderDeadLetters(deadLetters) {
  const title = "Dead letters";
  if (!deadLetters) {
    return createCard("dead-letters", createCardHeader(title), createPlaceholder(NO_REDIS_MESSAGE));
  }
  const {seconds, total, reasons} = deadLetters;
  const columns = [
    {title: "Topic", renderCell: ({topic}) => topic},
    {title: "Reason", classes: ".wide", renderCell: ({reason}) => createUserText(reason)},
    {title: "Count", classes: ".numeric", renderCell: ({count}) => formatCount(count)},
  ];
  return createCard("dead-letters",
    createCardHeader(title, `Rejected messages, last ${formatDuration(seconds)}`,
      createBadge(total ? "warning" : "neutral", formatCount(total))),
    total
      ? createTable(reasons, {columns, getKey: ({topic, reason}) => `${topic} ${reason}`})
      : createPlaceholder("No message was rejected"));
}
