// A small chart of the last minute, with the newest value of each line above it.

import { element, figure, shape } from "./dom.js";

export const WINDOW_SECONDS = 60;
const HEIGHT = 100;
const LONGEST_GAP_SECONDS = 10; // a line is broken across a longer one

function roundUp(value) {
  const decade = 10 ** Math.floor(Math.log10(value));
  return decade * [1, 2, 3, 5, 10].find((step) => step * decade >= value);
}

/** The runs of points that are close in time, each as a list of [x, y]. */
function runsOf(points, now, top) {
  const runs = [];
  points.forEach(([time, value], index) => {
    if (!index || time - points[index - 1][0] > LONGEST_GAP_SECONDS) runs.push([]);
    runs.at(-1).push([WINDOW_SECONDS - (now - time), HEIGHT * (1 - value / top)]);
  });
  return runs;
}

export class Chart {
  #lines;
  #leastTop;
  #scale = element("span", { className: "scale" });

  /** `units` has an entry for each line. */
  constructor(title, units, leastTop) {
    this.#leastTop = leastTop;
    this.#lines = units.map((unit, index) => ({
      points: [],
      value: element("b", {}, "–"),
      unit,
      area: shape("path", { class: `area line-${index}` }),
      stroke: shape("path", { class: `stroke line-${index}` }),
      dots: shape("path", { class: `stroke dots line-${index}` }),
    }));
    const plot = shape("svg", { viewBox: `0 0 ${WINDOW_SECONDS} ${HEIGHT}`, preserveAspectRatio: "none" });
    plot.append(...this.#lines.flatMap((line) => [line.area, line.stroke, line.dots]));
    const values = this.#lines.map((line, index) => element("span", { className: `line-${index}` }, line.value, line.unit));
    const caption = element("figcaption", {}, element("h3", {}, title), ...values);
    this.node = element("figure", {}, caption, element("div", { className: "plot" }, plot, this.#scale));
  }

  /** Lets time pass while nothing is known. The lines move on, and no value is shown as the newest. */
  pause(now) {
    this.add(now, []);
    for (const line of this.#lines) line.value.textContent = "–";
  }

  /** A value is NaN if nothing happened that it could be measured on. */
  add(now, values) {
    this.#lines.forEach((line, index) => {
      if (Number.isFinite(values[index])) line.points.push([now, values[index]]);
      line.points = line.points.filter(([time]) => time >= now - WINDOW_SECONDS);
    });
    const top = roundUp(Math.max(this.#leastTop, ...this.#lines.flatMap((line) => line.points.map(([, y]) => y))));
    this.#scale.textContent = figure(top);
    for (const { points, value, area, stroke, dots } of this.#lines) {
      const runs = runsOf(points, now, top);
      value.textContent = points.length ? figure(points.at(-1)[1]) : "–";
      stroke.setAttribute("d", runs.map((run) => `M${run.join("L")}`).join(""));
      dots.setAttribute("d", runs.map((run) => `M${run.at(-1)}h0`).join("")); // so that a lone sample shows
      area.setAttribute("d", runs.map((run) => `M${run[0][0]},${HEIGHT}L${run.join("L")}V${HEIGHT}z`).join(""));
    }
  }
}
