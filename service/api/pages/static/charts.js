// The overview's figures, plot and confusion table.

import { textElement } from "./elements.js";
import { rounded } from "./words.js";

const MOST_IN_A_MATRIX = 12;
const FEWEST_STEPS = 12;
const TOO_WIDE = 0.5; // an interval whose middle would mislead

export function when(time, withSeconds = false) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], {
    ...(!isToday && { month: "short", day: "numeric" }),
    ...{ hour: "numeric", minute: "2-digit" },
    ...(withSeconds && { second: "2-digit" }),
  });
}

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// All four are shares of the drawing.
function box(kind, left, width, top = 0, height = 1) {
  const [x, y, w, h] = [left, top, width, height].map((share) => `${100 * share}%`);
  return shape("rect", { class: kind, x, y, width: w, height: h });
}

// A value with its interval, on a line from 0 to `scale`, beside a mark for its goal.
export function figure({ title, estimate, goal, scale, lines }) {
  const at = (share) => share / (scale ?? 1);
  const drawing = shape("svg", { class: "interval", "aria-hidden": true });
  if (estimate) {
    const { value, low, high } = estimate;
    drawing.append(box("scale", 0, 1, 0.3, 0.4));
    if (low === undefined) drawing.append(box("point", 0, at(value), 0.3, 0.4));
    else {
      drawing.append(box("range", at(low), at(high - low), 0.3, 0.4));
      const cx = `${100 * at(value)}%`;
      drawing.append(shape("circle", { class: "point", cx, cy: "50%", r: 4 }));
    }
    if (goal) drawing.append(box("goal", at(goal) - 0.005, 0.01));
  }
  const isVague = estimate && estimate.high - estimate.low > TOO_WIDE;
  return [
    textElement("span", title, "muted"),
    textElement("span", isVague ? "Unsure" : estimate ? rounded(estimate.value) : "–", "value"),
    drawing,
    ...lines.map((line) => textElement("span", line, "muted")),
  ];
}

// A bar for each step with traffic, filled by the share that was accepted, or else flagged.
export function plot({ plot: steps, plot_step_seconds: seconds, max_error: budget }, now) {
  if (!steps.length) return [];
  const [field, word] = budget ? ["accepted", "Accepted"] : ["flags", "Flagged"];
  const length = 1000 * seconds;
  const end = (Math.floor(now / length) + 1) * length;
  const start = Math.min(Date.parse(steps[0].time), end - FEWEST_STEPS * length);
  const width = (0.85 * length) / (end - start);
  const shares = steps.map((step) => step[field] / step.images);
  const bars = steps.map(({ time, images }, index) => {
    const [left, share] = [(Date.parse(time) - start) / (end - start), shares[index]];
    const title = `${when(time, seconds < 60)}: ${rounded(share)} of ${images.toLocaleString()}`;
    const parts = [box("all", left, width), box("part", left, width, 1 - share, share)];
    return shape("g", {}, shape("title", {}, title), ...parts);
  });
  const label = `${word}: ${rounded(shares[0])} at first, and ${rounded(shares.at(-1))} at last`;
  const ends = textElement("div", "", "ends muted");
  ends.append(textElement("span", when(start)), textElement("span", "now"));
  return [
    textElement("figcaption", `${word} over time, 0 to 100%`, "muted"),
    shape("svg", { role: "img", "aria-label": label }, ...bars),
    ends,
  ];
}

// With many classes, the commonest mistakes in place of a matrix.
export function confusionTable(pairs) {
  const table = document.createElement("table");
  const addRow = (...cells) => table.insertRow().append(...cells);
  const head = (name) => {
    const text = name ?? "none of these";
    return Object.assign(textElement("th", text), { title: text });
  };
  const classes = [...new Set(pairs.flatMap(({ label, predicted }) => [label, predicted]))];
  if (classes.length > MOST_IN_A_MATRIX) {
    const mistakes = pairs.filter(({ label, predicted }) => label !== predicted);
    addRow(...["True", "Predicted", "Images"].map(head));
    for (const { label, predicted, images } of mistakes.slice(0, MOST_IN_A_MATRIX)) {
      addRow(head(label), head(predicted), textElement("td", images));
    }
    return table;
  }
  classes.sort((a, b) => (a ?? "\uffff").localeCompare(b ?? "\uffff", [], { numeric: true }));
  const columns = classes.filter((name) => name !== null);
  table.createCaption().textContent = "Rows: true. Columns: predicted.";
  addRow(head(""), ...columns.map(head));
  for (const label of classes.filter((name) => pairs.some((pair) => pair.label === name))) {
    const cells = columns.map((predicted) => {
      const found = pairs.find((pair) => pair.label === label && pair.predicted === predicted);
      return textElement("td", found?.images ?? "", found && (label === predicted ? "good" : "bad"));
    });
    addRow(head(label), ...cells);
  }
  return table;
}
