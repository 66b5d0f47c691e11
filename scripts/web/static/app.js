// Opening images, switching views and downloading results.

import { post, useImage } from "./api.js";
import { resetAsk, startAsk } from "./ask.js";
import { resetAttention, startAttention } from "./attention.js";
import { $, all, html, showError } from "./dom.js";
import { openFields } from "./field.js";
import { resetFind, startFind, startRecognize } from "./find.js";
import { resetRegions, startDrawing } from "./regions.js";
import { redraw, setImage, shownResult } from "./stage.js";

const { classList, dataset } = document.body;
const info = await (await fetch("v1/info")).json();
let fileName;
let opening = new AbortController();

function readAsDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(file);
  });
}

async function openImage(file) {
  if (!file) return;
  opening.abort();
  const { signal } = (opening = new AbortController());
  classList.add("opening");
  try {
    // Base64 takes four bytes for three, and the rest of a request needs a little room.
    const mebibytes = Math.floor((0.75 * info.limits.request_bytes) / 2 ** 20) - 1;
    if (file.size > mebibytes * 2 ** 20) throw new Error(`it is larger than the limit of ${mebibytes} MiB`);
    if (!file.size) throw new Error("it is empty");
    const image = await readAsDataUrl(file);
    const shown = await (await post("preview", { image }, signal)).json();
    fileName = file.name;
    useImage(image);
    setImage(shown);
    classList.add("has-image");
    for (const reset of [resetRegions, resetAsk, resetFind, resetAttention]) reset();
    $("#about").textContent = `${file.name} · ${shown.width} × ${shown.height}`;
    $("#notice").hidden = true;
  } catch (error) {
    if (!signal.aborted) showError(new Error(`${file.name}: ${error.message}`));
  }
  if (!signal.aborted) classList.remove("opening");
}

async function openExample() {
  await openImage(new File([await (await fetch("example.jpg")).blob()], "example.jpg"));
}

function switchView(view) {
  dataset.view = view;
  for (const tab of all("[role=tab]")) tab.ariaSelected = tab.dataset.view === view;
  for (const panel of all("[role=tabpanel]")) panel.hidden = panel.dataset.view !== view;
  classList.toggle("draws", view === "recognize" ? info.can.recognize : view !== "find" && info.can.read_regions);
  if (view === "field") openFields(info.fields);
  redraw();
}

async function download() {
  const response = await post("coco", { results: [{ ...shownResult(), file_name: fileName }] });
  const href = URL.createObjectURL(await response.blob());
  html("a", { href, download: `${fileName.replace(/\.\w+$/, "")}-${dataset.view}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

for (const start of [startDrawing, startAsk, startFind, startRecognize, startAttention, resetRegions]) start(info);
for (const tab of all("[role=tab]")) tab.onclick = () => switchView(tab.dataset.view);
for (const button of all(".open")) button.onclick = () => $("#file").click();
$("#example").onclick = () => openExample().catch(showError);
$("#download").onclick = () => download().catch(showError);
$("#file").onchange = ({ target }) => {
  openImage(target.files[0]);
  target.value = ""; // or choosing the same file again would do nothing
};
document.onpaste = (event) => openImage(event.clipboardData.files[0]);
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  classList.toggle("dropping", event.type === "dragover");
  if (event.type === "drop") openImage(event.dataTransfer.files[0]);
};
switchView("ask");
