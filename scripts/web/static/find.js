// Finding by phrase, and recognising.

import { call } from "./api.js";
import { $, html, whileBusy } from "./dom.js";
import { regionEvents, regions } from "./regions.js";
import { colour, lightOnHover, show } from "./stage.js";

export function resetFind() {
  $("#found").replaceChildren();
  $("#labels").replaceChildren();
}

function groundingRow({ phrase, instances }, index) {
  const summary = instances.length ? `${instances.length} found · ${instances[0].score.toFixed(2)}` : "not found";
  const look = { "--colour": colour(index), className: instances.length ? "" : "absent" };
  return lightOnHover(html("li", look, html("span", { className: "swatch" }), phrase, html("small", {}, summary)), index);
}

function labelRow({ text, score }, _, [best]) {
  const bar = html("span", { className: "bar", "--share": `${(100 * score) / best.score}%` });
  return html("li", {}, text, html("small", {}, `${(100 * score).toFixed(1)}%`), bar);
}

function list(view, element, result) {
  const rows = result.labels?.map(labelRow) ?? result.groundings.map(groundingRow);
  element.replaceChildren(...(rows.length ? rows : [html("li", { className: "absent" }, "Nothing was recognised.")]));
  show(view, result);
}

export function startFind(info) {
  const [form, threshold] = [$("#find"), $("#threshold")];
  form.onsubmit = whileBusy(form, async () => {
    const phrases = $("#phrases").value.split(",").map((phrase) => phrase.trim()).filter(Boolean);
    if (!phrases.length) throw new Error("Type a phrase to find.");
    list("find", $("#found"), await call("ground", { phrases, threshold: threshold.valueAsNumber }));
  });
  threshold.value = info.threshold;
  threshold.oninput = () => ($("#find output").value = threshold.valueAsNumber.toFixed(2));
  threshold.onchange = () => $("#found").firstChild && form.requestSubmit();
  threshold.oninput();
}

export function startRecognize(info) {
  const [form, where] = [$("#recognize"), $("#where")];
  if (!info.can.recognize) {
    $("#recognize p").textContent = "This checkpoint has no recognizer. Use Find, which takes your own phrases.";
    for (const control of form.elements) control.hidden = true;
  }
  form.onsubmit = whileBusy(form, async () => {
    list("recognize", $("#labels"), await call("recognize", { region: regions[where.selectedIndex - 1]?.input }));
  });
  $("#everything").onclick = whileBusy(form, async () => list("recognize", $("#labels"), await call("ground_all", {})));
  regionEvents.addEventListener("change", ({ detail: drawn }) => {
    where.replaceChildren(new Option("The whole image"), ...regions.map(({ number, kind }) => new Option(`Region @${number} (${kind})`)));
    if (drawn && document.body.dataset.view === "recognize") where.selectedIndex = regions.length;
  });
}
