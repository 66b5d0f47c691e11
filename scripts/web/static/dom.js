// Building the page. Strings only ever become text nodes, never markup.

export const $ = (selector) => document.querySelector(selector);
export const all = (selector) => [...document.querySelectorAll(selector)];

/** An HTML element. Keys of `properties` that start with -- are CSS variables. */
export function html(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("--")) element.style.setProperty(name, value);
    else element[name] = value;
  }
  element.append(...children);
  return element;
}

export function svg(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

let noticeTimer;
export function showError(error) {
  if (error.name === "AbortError") return;
  const notice = Object.assign($("#notice"), { textContent: error.message, hidden: false });
  notice.onclick = () => (notice.hidden = true);
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(notice.onclick, 10_000);
}

/** An event handler that runs `work` while `form` shows that it is busy, unless it already is. */
export function whileBusy(form, work) {
  return async (event) => {
    event.preventDefault();
    if (form.classList.contains("busy")) return;
    $("#notice").hidden = true;
    form.classList.add("busy");
    await work().catch(showError);
    form.classList.remove("busy");
  };
}
