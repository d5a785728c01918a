// Renders a model's shadow metrics over time.

import {renderChart} from "../../components/chart.js";
import {formatCount, formatDecimal, formatMilliseconds, formatPercent, pluralize} from "../../format.js";

export function renderCharts(model) {
  const noScoredRequests = "No scored request in this range";
  const describeSample = ({requests}) => pluralize(requests, "request");
  const fallbackCounts = Object.entries(model.total.fallbacks)
    .map(([reason, count]) => `${reason} ${formatCount(count)}`);
  const chartOptions = [
    {
      title: "MRR against feedback",
      subtitle: "Both orders, on the same requests",
      seriesList: [
        {label: "static", field: "static_mrr", colorClass: "static"},
        {label: "model", field: "model_mrr", colorClass: "model"},
      ],
      formatValue: value => formatDecimal(value, 2),
      suggestedMax: 0.4,
      describeSample: ({sessions}) => pluralize(sessions, "rated session"),
      placeholder: "No feedback in this range",
    },
    {
      title: "Agreement with static",
      subtitle: "Similarity of the two orders",
      seriesList: [
        {label: "same top", field: "same_top", colorClass: "model"},
        {label: "rank correlation", field: "rank_correlation", colorClass: "accent"},
      ],
      formatValue: value => formatDecimal(value, 2),
      suggestedMax: 1,
      placeholder: noScoredRequests,
    },
    {
      title: "Model latency",
      subtitle: `Per request; the gate is ${formatMilliseconds(model.max_latency_ms)}`,
      seriesList: [
        {label: "p50", field: "latency_p50_ms", colorClass: "accent"},
        {label: "p95", field: "latency_p95_ms", colorClass: "model"},
      ],
      formatValue: formatMilliseconds,
      suggestedMax: Math.min(model.max_latency_ms, 5),
      threshold: model.max_latency_ms,
      placeholder: noScoredRequests,
    },
    {
      title: "Fallbacks",
      subtitle: fallbackCounts.join(", ") || "Requests that the model did not score",
      seriesList: [{label: "share of requests", field: "fallback_rate", colorClass: "negative"}],
      formatValue: formatPercent,
      suggestedMax: 0.04,
      placeholder: "No request in this range",
    },
  ];
  return chartOptions.map(options => renderChart(model.points, {describeSample, ...options}));
}
