// The image, and the result that is drawn over it. Each view keeps its own result. Coordinates are the image's pixels.

import { $, all, html, svg } from "./dom.js";
import { outlinePath } from "./outline.js";

const COLOURS = ["#2bb0ff", "#ffb000", "#00d682", "#ff6bb2", "#b18cff", "#00e1e1", "#ff7a45", "#bee628"];
export const HEAT_RAMP = [[10, 10, 50], [40, 30, 120], [150, 40, 120], [250, 120, 30], [255, 250, 140]];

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
  $("#tags").replaceChildren(...found.map(drawTag));
  drawHeat(result?.heat);
  $("#download").disabled = !result;
}

/** Makes pointing at `element` pick out the instances of the shown result's grounding `index`. */
export function lightOnHover(element, index, isShown = () => true) {
  const light = (on) => all(`#stage [data-index="${index}"]`).forEach((part) => part.classList.toggle("lit", on));
  element.onpointerenter = () => light(isShown());
  element.onpointerleave = () => light(false);
  return element;
}

/** Puts a label at a pixel, on the side of it that has room. */
export function place(label, x, y, gap = 3) {
  const [across, down] = [Math.max(0, x / size.width), Math.max(0, y / size.height)];
  const side = across > 0.85 ? { right: `${gap}px` } : { left: `calc(${100 * across}% + ${gap}px)` };
  Object.assign(label.style, side, { top: `min(${100 * down}% + ${gap}px, 100% - 24px)` });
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

function drawTag({ phrase, score, box, index }) {
  const tag = html("span", { "--colour": colour(index) }, `${phrase} ${score.toFixed(2)}`);
  tag.dataset.index = index;
  return place(tag, box[0], box[1]);
}

function drawHeat(map) {
  const canvas = $("#heat");
  canvas.hidden = !map;
  if (!map) return;
  Object.assign(canvas, { width: map[0].length, height: map.length });
  const values = map.flat();
  const peak = values.reduce((a, b) => Math.max(a, b), Number.MIN_VALUE);
  const pixels = values.flatMap((value) => {
    const along = (value / peak) * (HEAT_RAMP.length - 1);
    const [low, high] = [HEAT_RAMP[Math.floor(along)], HEAT_RAMP[Math.ceil(along)]];
    return [...low.map((channel, index) => channel + (high[index] - channel) * (along % 1)), 255];
  });
  canvas.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(pixels), canvas.width), 0, 0);
}
