// Drawing regions. They last until they are removed or another image is opened, and questions name them as @1, @2...

import { call } from "./api.js";
import { $, all, html, showError, svg } from "./dom.js";
import { outlinePath } from "./outline.js";
import { place, rectangle, size } from "./stage.js";

const DRAG_PIXELS = 5; // on the screen; a shorter drag is a click

/** Each has its `number`, its `kind`, the `input` that the API takes and, if it snaps, the object's `outline`. */
export const regions = [];
/** Gets "change" events, whose `detail` is the region that was just drawn, if one was. */
export const regionEvents = new EventTarget();

let tool = "pointer";
let lastNumber = 0; // numbers are not used again, since earlier turns still show them
let stroke = null;

export function resetRegions() {
  regions.length = lastNumber = 0;
  changed();
}

export function removeRegion(region) {
  regions.splice(regions.indexOf(region), 1);
  changed();
}

function changed(drawn = null) {
  draw();
  regionEvents.dispatchEvent(new CustomEvent("change", { detail: drawn }));
}

function pixelOf(event) {
  const frame = $("#stage").getBoundingClientRect();
  const within = (share, length) => Math.round(Math.min(Math.max(share, 0), 1) * length * 100) / 100;
  return [within((event.clientX - frame.left) / frame.width, size.width), within((event.clientY - frame.top) / frame.height, size.height)];
}

function regionOf({ points, dragged }) {
  const [[x1, y1], [x2, y2]] = [points[0], points.at(-1)];
  const snap = $("#snap").checked;
  if (!dragged) return { kind: "point", input: { point: points[0], snap } };
  if (tool === "scribble") return { kind: "scribble", input: { scribble: points } };
  if (x1 === x2 || y1 === y2) return null;
  return { kind: "box", input: { box: [Math.min(x1, x2), Math.min(y1, y2), Math.max(x1, x2), Math.max(y1, y2)], snap } };
}

function shapesOf({ kind, input, outline }) {
  const points = input.scribble ?? [input.point, input.point];
  const shape = input.box ? rectangle(input.box) : svg("path", { class: kind, d: `M${points.join("L")}` });
  return outline ? [svg("path", { class: "snapped", d: outline }), shape] : [shape];
}

function badgeOf({ number, input }) {
  const [x, y] = input.box ?? input.point ?? input.scribble[0];
  return place(html("span", {}, `@${number}`), x, y, input.box ? 0 : 20);
}

function draw() {
  const unfinished = stroke && regionOf(stroke);
  $("#shapes").replaceChildren(...[...regions, ...(unfinished ? [unfinished] : [])].flatMap(shapesOf));
  $("#badges").replaceChildren(...regions.map(badgeOf));
  $("#clear").disabled = !regions.length;
}

async function showSnapped(region) {
  region.outline = outlinePath((await call("outline", { region: region.input })).mask);
  draw();
}

export function startDrawing() {
  const stage = $("#stage");
  stage.onpointerdown = (event) => {
    if (event.button || !event.isPrimary || !document.body.classList.contains("draws")) return;
    stage.setPointerCapture(event.pointerId);
    stroke = { points: [pixelOf(event)], start: event, dragged: false };
    draw();
  };
  stage.onpointermove = (event) => {
    if (!stroke || !event.isPrimary) return;
    stroke.points.push(pixelOf(event));
    stroke.dragged ||= Math.hypot(event.clientX - stroke.start.clientX, event.clientY - stroke.start.clientY) > DRAG_PIXELS;
    draw();
  };
  stage.onpointerup = stage.onpointercancel = (event) => {
    const region = stroke && event.type === "pointerup" && regionOf(stroke);
    stroke = null;
    if (!region) return draw();
    regions.push(Object.assign(region, { number: ++lastNumber }));
    changed(region);
    if (region.input.snap) showSnapped(region).catch(showError);
  };
  for (const button of all("[data-tool]")) {
    button.onclick = () => {
      tool = button.dataset.tool;
      for (const other of all("[data-tool]")) other.ariaPressed = other === button;
    };
  }
  $("#clear").onclick = () => {
    regions.length = 0;
    changed();
  };
}

/**
 * A typed question as the API takes it, and as it is shown. Each @1 becomes <region>, and a typed <region> stands for
 * the next region. A question that names none gets those that are not among `known`, the earlier turns' regions.
 */
export function resolveQuestion(typed, known = []) {
  const byNumber = (number) => regions.find((region) => region.number === Number(number));
  const mention = /(?<!\w)@(\d+)\b/g;
  // The zero-width space keeps it text once a later turn has regions.
  if (!regions.length) return { question: typed.replaceAll("<region>", "<\u200bregion>"), used: [], parts: [typed] };
  const remaining = [...regions];
  let text = typed.replaceAll("<region>", () => {
    if (!remaining.length) throw new Error("The question has more <region> placeholders than there are regions.");
    return `\0@${remaining.shift().number}\0`;
  });
  if (!text.match(mention)) text += regions.map((region) => (known.includes(region) ? "" : ` @${region.number}`)).join("");
  const parts = text.split(mention).map((part, index) => {
    if (index % 2 && !byNumber(part)) throw new Error(`There is no region @${part}.`);
    return index % 2 ? byNumber(part) : part.replaceAll("\0", "");
  });
  const question = parts.map((part) => (part.number ? "<region>" : part)).join("");
  return { question, used: parts.filter((part) => part.number), parts };
}

export const mentionOf = (region) => html("span", { className: "mention" }, `@${region.number}`);
