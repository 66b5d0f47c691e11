// The 3D viewers of the fields that the server was started with. Each has a port of its own.

import { $, html } from "./dom.js";

export function openFields(fields) {
  if (!fields.length || $("#fields iframe")) return;
  const frame = html("iframe", { title: "3D viewer" });
  const link = html("a", { className: "push", target: "_blank" }, "Open in a new tab");
  const choice = html("select", { ariaLabel: "Field" }, ...fields.map(({ name, port }) => new Option(name, port)));
  choice.onchange = () => (frame.src = link.href = `http://${location.hostname}:${choice.value}/`);
  choice.onchange();
  $("#fields").replaceChildren(html("div", { className: "row" }, choice, link), frame);
}
