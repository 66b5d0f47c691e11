// The conversation.

import { ask, call } from "./api.js";
import { $, all, html, whileBusy } from "./dom.js";
import { mentionOf, regionEvents, regions, removeRegion, resolveQuestion } from "./regions.js";
import { colour, lightOnHover, show, shownResult } from "./stage.js";

const [form, box, turns] = [$("#ask"), $("#question"), $("#turns")];
let history = []; // the finished turns, each with its `question`, its `answer` and the regions that it `used`
let running = new AbortController();

export function resetAsk() {
  running.abort();
  history = [];
  turns.replaceChildren();
  show("ask", null);
}

/** Shows a question at once. `answer` fills the element that it is given, and gives the result. */
async function addTurn(parts, answer) {
  const reply = html("p", { className: "answer writing" });
  const question = html("p", { className: "question" }, ...parts.map((part) => (part.number ? mentionOf(part) : part)));
  const turn = html("div", { className: "turn" }, question, reply);
  turns.append(turn);
  turn.scrollIntoView({ block: "nearest" });
  try {
    const result = await answer(reply);
    turn.onclick = () => {
      for (const other of all(".turn")) other.classList.toggle("shown", other === turn);
      show("ask", result);
    };
    if (turn.isConnected) turn.onclick();
  } catch (error) {
    const stopped = error.name === "AbortError";
    reply.append(html("span", { className: stopped ? "absent" : "failed" }, reply.textContent && " ", stopped ? "Stopped." : error.message));
  }
  reply.classList.remove("writing");
  turn.scrollIntoView({ block: "nearest" });
}

/** The text, with each grounded phrase in its mask's colour. */
function colourPhrases(result) {
  const characters = [...result.text]; // spans count code points, and JavaScript's strings do not
  const nodes = [];
  let done = 0;
  result.groundings.forEach(({ span: [start, end], instances }, index) => {
    if (start < done) return;
    const look = instances.length ? { "--colour": colour(index) } : { className: "absent", title: "Not found" };
    const mark = html("mark", look, characters.slice(start, end).join(""));
    nodes.push(characters.slice(done, start).join(""), lightOnHover(mark, index, () => shownResult() === result));
    done = end;
  });
  return [...nodes, characters.slice(done).join("")];
}

async function converse({ question, used, parts }) {
  const earlier = history.flatMap((turn) => turn.used);
  const request = {
    question,
    regions: [...earlier, ...used].map((region) => region.input),
    history: history.map((turn) => [turn.question, turn.answer]),
    grounded: $("#grounded").checked,
  };
  running = new AbortController();
  await addTurn(parts, async (reply) => {
    const onText = (text) => {
      reply.textContent = text;
      turns.scrollTop = turns.scrollHeight;
    };
    const result = await ask(request, onText, running.signal);
    reply.replaceChildren(...colourPhrases(result));
    history.push({ question, used, answer: result.text });
    return result;
  });
}

async function describeRegions() {
  const described = [...regions];
  running = new AbortController();
  await addTurn(["Describe each region."], async (reply) => {
    const result = await call("describe", { regions: described.map((region) => region.input) }, running.signal);
    reply.append(...result.captions.map((caption, index) => html("div", {}, mentionOf(described[index]), " ", caption)));
    return result;
  });
}

function insertMention(region) {
  const space = /\S$/.test(box.value.slice(0, box.selectionStart)) ? " " : "";
  box.setRangeText(`${space}@${region.number} `, box.selectionStart, box.selectionEnd, "end");
  box.focus();
}

function chipOf(region) {
  const name = html("button", { type: "button", title: "Put it in the question" }, mentionOf(region), region.kind);
  const remove = html("button", { type: "button", ariaLabel: `Remove region ${region.number}` }, "×");
  name.onclick = () => insertMention(region);
  remove.onclick = () => removeRegion(region);
  return html("span", { className: "chip" }, name, remove);
}

export function startAsk(info) {
  if (!info.can.ground) Object.assign($("#grounded"), { checked: false, disabled: true });
  form.onsubmit = whileBusy(form, async () => {
    if (!document.body.classList.contains("has-image")) throw new Error("Open an image first.");
    const resolved = resolveQuestion(box.value.trim(), history.flatMap((turn) => turn.used));
    box.value = "";
    await converse(resolved);
  });
  box.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (box.value.trim()) form.requestSubmit();
  };
  const caption = "Describe the image briefly.";
  $("#caption").onclick = whileBusy(form, () => converse({ question: caption, used: [], parts: [caption] }));
  $("#describe").onclick = whileBusy(form, describeRegions);
  $("#stop").onclick = () => running.abort();
  $("#restart").onclick = resetAsk;
  regionEvents.addEventListener("change", ({ detail: drawn }) => {
    $(".regions").replaceChildren(...regions.map(chipOf));
    $("#describe").hidden = !regions.length;
    $("#caption").hidden = !document.body.classList.contains("has-image");
    box.placeholder = regions.length ? `Ask about @${regions.at(-1).number}` : "Ask a question";
    if (!drawn || document.body.dataset.view !== "ask") return;
    if (box.value.trim()) insertMention(drawn);
    else if (matchMedia("(pointer: fine)").matches) box.focus(); // on a phone, the keyboard would cover the image
  });
}
