// A line chart over time, whose values can be read by pointer, by tap and with the arrow keys.
//
// `points` is a list of [timestamp, metrics]. A series is {label, field, colorClass}, where `field` is a key of
// `metrics` whose value is null for a period without data. An optional `intervalField` names a [low, high] pair, which
// is drawn as an error bar. Coordinates are percentages, so the chart fits any width without scaling its text.

import {createElement} from "../dom.js";
import {formatDateTime, formatTime} from "../format.js";
import {Component, h} from "../vendor/preact.js";
import {createCardHeader, createPlaceholder} from "./card.js";

const SECONDS_PER_HOUR = 3600;
const INDEX_STEP_BY_KEY = {ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1, Home: -Infinity, End: Infinity};

/**
 * The y axis includes 0, `options.suggestedMax` and all values, and `options.threshold` is drawn if it is within that
 * range. `options.describeSample(metrics)` returns the sample size of a point, as text.
 */
export function renderChart(points, options) {
  const {title, subtitle, seriesList, placeholder} = options;
  const filledPoints = points.filter(([, metrics]) => seriesList.some(({field}) => metrics[field] != null));
  return createElement("section.card.chart",
    createCardHeader(title, subtitle),
    filledPoints.length ? h(LineChart, {points, filledPoints, ...options}) : createPlaceholder(placeholder));
}

class LineChart extends Component {
  // The selection is a time and not an index, so that it stays on its point when older points are dropped.
  state = {selectedTime: null};

  render({points, filledPoints, title, seriesList, formatValue, suggestedMax, threshold, describeSample}) {
    const values = filledPoints
      .flatMap(([, metrics]) => seriesList.map(({field, intervalField}) => [metrics[field], metrics[intervalField]]))
      .flat(2)
      .filter(value => value != null);
    const ticks = computeTicks(Math.min(0, ...values), Math.max(suggestedMax, ...values));
    const [startTime] = points[0];
    const [endTime] = points.at(-1);
    const duration = endTime - startTime;
    const scaleX = time => (duration ? (100 * (time - startTime)) / duration : 50);
    const scaleY = value => (100 * (ticks.at(-1) - value)) / (ticks.at(-1) - ticks[0]);
    const formatTimestamp = duration && duration < SECONDS_PER_HOUR ? formatTime : formatDateTime;

    // Without a selection, the legend shows the latest point.
    const {selectedTime} = this.state;
    const index = findNearestIndex(filledPoints, selectedTime ?? endTime);
    const [time, metrics] = filledPoints[index];
    const caption = [formatTimestamp(time), describeSample?.(metrics)].filter(Boolean).join(" · ");
    const formatSeriesValue = ({field, intervalField}) => {
      const interval = metrics[intervalField];
      const suffix = interval ? ` (${formatValue(interval[0])} to ${formatValue(interval[1])})` : "";
      return formatValue(metrics[field]) + suffix;
    };
    const valueTexts = seriesList.map(series => `${series.label} ${formatSeriesValue(series)}`);

    const plotAttributes = {
      tabindex: 0,
      role: "slider",
      "aria-label": `${title} over time`,
      "aria-valuemin": 0,
      "aria-valuemax": filledPoints.length - 1,
      "aria-valuenow": index,
      "aria-valuetext": [caption, ...valueTexts].join(", "),
      onPointerDown: this.#handlePointer,
      onPointerMove: this.#handlePointer,
      // A touch pointer leaves at the end of every tap, so its selection lasts until the chart loses the focus.
      onPointerLeave: event => event.pointerType !== "touch" && this.#selectTime(null),
      onBlur: () => this.#selectTime(null),
      onKeyDown: event => this.#handleKey(event, index),
    };
    const tickLabels = ticks.toReversed().map(tick => createElement("span", formatValue(tick)));
    const cursorX = `${scaleX(time)}%`;
    return [
      createElement(".axes",
        createElement(".y-axis", {"aria-hidden": true}, tickLabels),
        createElement(".plot", plotAttributes, createElement("svg",
          ticks.map(tick => createHorizontalLine(scaleY(tick), tick === 0 ? "zero" : "grid")),
          threshold <= ticks.at(-1) && createHorizontalLine(scaleY(threshold), "threshold"),
          selectedTime != null && createElement("line.cursor", {x1: cursorX, x2: cursorX, y2: "100%"}),
          seriesList.map(series => renderSeries(points, series, {scaleX, scaleY, markedTime: time})))),
        createElement(".x-axis", {"aria-hidden": true},
          duration > 0 && createElement("span", formatTimestamp(startTime)),
          createElement("span", formatTimestamp(endTime)))),
      createElement(".readout",
        createElement(".legend", seriesList.map(series => createElement("span",
          createElement(`i.${series.colorClass}`), `${series.label} `, createElement("b", formatSeriesValue(series))))),
        createElement("p.secondary", caption)),
    ];
  }

  #selectTime(selectedTime) {
    this.setState({selectedTime});
  }

  #handlePointer = event => {
    const {left, width} = event.currentTarget.getBoundingClientRect();
    const [startTime] = this.props.points[0];
    const [endTime] = this.props.points.at(-1);
    this.#selectTime(startTime + ((endTime - startTime) * (event.clientX - left)) / width);
  };

  #handleKey(event, index) {
    const step = INDEX_STEP_BY_KEY[event.key];
    if (!step) return;
    event.preventDefault();
    const {filledPoints} = this.props;
    const [time] = filledPoints[Math.min(Math.max(index + step, 0), filledPoints.length - 1)];
    this.#selectTime(time);
  }
}

function findNearestIndex(points, targetTime) {
  const distances = points.map(([time]) => Math.abs(time - targetTime));
  return distances.indexOf(Math.min(...distances));
}

/** A missing value interrupts the line. Isolated values, and the value at `markedTime`, are drawn as dots. */
function renderSeries(points, {field, intervalField, colorClass}, {scaleX, scaleY, markedTime}) {
  const values = points.map(([, metrics]) => metrics[field]);
  const lineCommands = [];
  const intervalCommands = [];
  const dots = [];
  for (const [index, [time, metrics]] of points.entries()) {
    if (values[index] == null) continue;
    const x = scaleX(time);
    const y = scaleY(values[index]);
    const startsSegment = values[index - 1] == null;
    const isIsolated = startsSegment && values[index + 1] == null;
    const interval = metrics[intervalField];
    lineCommands.push(`${startsSegment ? "M" : "L"}${x} ${y}`);
    if (interval) intervalCommands.push(`M${x} ${scaleY(interval[0])}V${scaleY(interval[1])}`);
    if (isIsolated || time === markedTime) dots.push(createElement("circle", {cx: `${x}%`, cy: `${y}%`, r: 3}));
  }
  return createElement(`g.${colorClass}`,
    createElement("svg", {viewBox: "0 0 100 100", preserveAspectRatio: "none"},
      createElement("path.interval", {d: intervalCommands.join("")}),
      createElement("path", {d: lineCommands.join("")})),
    dots);
}

/** Returns about five evenly spaced round values that cover [minValue, maxValue]. */
function computeTicks(minValue, maxValue) {
  const idealStep = (maxValue - minValue) / 4;
  const powerOfTen = 10 ** Math.floor(Math.log10(idealStep));
  // The factor 0.999 and the 1e-9 terms absorb floating-point error, which would otherwise add a tick.
  const step = powerOfTen * [1, 2, 2.5, 5, 10].find(factor => factor * powerOfTen >= idealStep * 0.999);
  const firstMultiple = Math.floor(minValue / step + 1e-9);
  const lastMultiple = Math.ceil(maxValue / step - 1e-9);
  const tickCount = lastMultiple - firstMultiple + 1;
  return Array.from({length: tickCount}, (_, index) => Number(((firstMultiple + index) * step).toPrecision(6)));
}

function createHorizontalLine(y, className) {
  return createElement(`line.${className}`, {x2: "100%", y1: `${y}%`, y2: `${y}%`});
}
