// Where the model looked for each word of an answer.

import { ask } from "./api.js";
import { $, all, html, whileBusy } from "./dom.js";
import { HEAT_RAMP } from "./heat.js";
import { resolveQuestion } from "./regions.js";
import { show } from "./stage.js";

const [form, words, legend] = [$("#explain"), $("#words"), $("#legend")];

export function resetAttention() {
  words.replaceChildren();
  legend.hidden = true;
  show("attention", null);
}

function wordButton(result, { word, map }) {
  const button = html("button", {}, word);
  button.onpointerenter = button.onfocus = () => {
    for (const other of all("#words button")) other.ariaPressed = other === button;
    show("attention", { ...result, heat: map });
  };
  return button;
}

async function explain() {
  const { question, used } = resolveQuestion($("#explained").value.trim());
  resetAttention();
  const request = { question, regions: used.map((region) => region.input), explain: true };
  const { attention = [], ...result } = await ask(request, (text) => (words.textContent = text));
  words.replaceChildren(...attention.map((one) => wordButton(result, one)));
  legend.hidden = !attention.length;
  words.firstChild?.onfocus();
}

export function startAttention() {
  form.onsubmit = whileBusy(form, explain);
  $("#legend span").style.background = `linear-gradient(90deg, ${HEAT_RAMP.map((colour) => `rgb(${colour})`)})`;
}
