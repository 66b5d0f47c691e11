// The image, and the result that is drawn over it. Each view keeps its own result. Coordinates are the image's pixels.

import { $, all, html, svg } from "./dom.js";
import { drawHeat } from "./heat.js";
import { outlinePath, stripsOf } from "./outline.js";

const COLOURS = ["#2bb0ff", "#ffb000", "#00d682", "#ff6bb2", "#b18cff", "#00e1e1", "#ff7a45", "#bee628"];

export const size = { width: 1, height: 1 };
const results = new Map();

export const colour = (index) => COLOURS[index % COLOURS.length];
export const shownResult = () => results.get(document.body.dataset.view);

export function setImage({ width, height, preview }) {
  Object.assign(size, { width, height });
  $("#photo").src = preview;
  $("#stage").style.setProperty("--aspect", width / height);
  for (const layer of all("#stage svg")) layer.setAttribute("viewBox", `0 0 ${width} ${height}`);
  results.clear();
  redraw();
}

/** `result` is an answer of the API, or null. Its `heat`, if any, is one word's attention map. */
export function show(view, result) {
  results.set(view, result);
  redraw();
}

export function redraw() {
  const result = shownResult();
  const found = (result?.groundings ?? []).flatMap(({ phrase, instances }, index) =>
    instances.map((instance) => ({ ...instance, phrase, index })),
  );
  found.sort((a, b) => b.area - a.area);
  $("#masks").replaceChildren(...found.map(drawInstance));
  $("#tags").replaceChildren(...found.sort((a, b) => b.score - a.score).map(drawTag));
  spreadTags();
  drawHeat($("#heat"), result?.heat);
  $("#download").disabled = !result;
}

/** Moves each tag off those with higher scores. One with no room nearby shows only when its phrase is pointed at. */
function spreadTags() {
  const tags = all("#tags span");
  for (const tag of tags) tag.style.marginTop = 0;
  const frame = $("#stage").getBoundingClientRect();
  const taken = [];
  tags.map((tag) => tag.getBoundingClientRect()).forEach(({ left, right, top, height }, index) => {
    const isFree = (y) =>
      y >= frame.top && y + height <= frame.bottom &&
      taken.every((other) => right <= other.left || left >= other.right || Math.abs(y - other.y) >= height);
    const shift = [0, -1, 1, -2, 2].map((rows) => rows * (height + 2)).find((shift) => isFree(top + shift));
    tags[index].classList.toggle("crowded", shift === undefined);
    if (shift === undefined) return;
    tags[index].style.marginTop = `${shift}px`;
    taken.push({ left, right, y: top + shift });
  });
}
new ResizeObserver(spreadTags).observe($("#stage"));

/** Makes pointing at `element` pick out the instances of the shown result's grounding `index`. */
export function lightOnHover(element, index, isShown = () => true) {
  const light = (on) => all(`#stage [data-index="${index}"]`).forEach((part) => part.classList.toggle("lit", on));
  element.onpointerenter = () => light(isShown());
  element.onpointerleave = () => light(false);
  return element;
}

/** Puts a label's middle `lift` screen pixels above a pixel, as far as the image's edges allow. */
export function place(label, x, y, lift = 0) {
  const margin = `${Math.min(label.textContent.length, 30) / 2 + 1}ch`;
  label.style.left = `clamp(${margin}, ${(100 * x) / size.width}%, 100% - ${margin})`;
  label.style.top = `clamp(12px, ${(100 * y) / size.height}% - ${lift}px, 100% - 12px)`;
  return label;
}

export function rectangle([x1, y1, x2, y2]) {
  return svg("rect", { x: x1, y: y1, width: x2 - x1, height: y2 - y1 });
}

function drawInstance({ mask, box, index }) {
  const group = svg("g", { "data-index": index }, svg("path", { d: outlinePath(mask) }), rectangle(box));
  group.style.setProperty("--colour", colour(index));
  return group;
}

/** On top of the mask's thickest part, since a corner of its box may lie on another thing. */
function drawTag({ phrase, score, mask, box: [x1, y1, x2], index }) {
  const tag = html("span", { "--colour": colour(index) }, `${phrase} ${score.toFixed(2)}`);
  tag.dataset.index = index;
  const [x, top] = stripsOf(mask).reduce((a, b) => (b[2] - b[1] > a[2] - a[1] ? b : a), [(x1 + x2) / 2, y1, y1]);
  return place(tag, x, top, 8);
}
