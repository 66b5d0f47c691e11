// Calls to the server, each of which carries the open image.

let image = null;
let lifetime = new AbortController();

/** Calls about the earlier image end here, so that their results cannot land on this one. */
export function useImage(dataUrl) {
  lifetime.abort();
  [image, lifetime] = [dataUrl, new AbortController()];
}

export async function post(route, body, signal) {
  const headers = { "Content-Type": "application/json" };
  const response = await fetch(`v1/${route}`, { method: "POST", headers, body: JSON.stringify(body), signal }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server does not answer. Is deixis serve still running?");
  });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  throw new Error(refusal?.error?.message ?? `The server answered with status ${response.status}.`);
}

function postWithImage(route, body, signal) {
  if (!image) throw new Error("Open an image first.");
  return post(route, { image, ...body }, signal ? AbortSignal.any([lifetime.signal, signal]) : lifetime.signal);
}

export async function call(route, body, signal) {
  return (await postWithImage(route, body, signal)).json();
}

/** Gives the whole reply, and calls `onText` with the text so far. */
export async function ask(body, onText, signal) {
  const response = await postWithImage("ask", { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (pending + piece.value).split("\n");
    pending = lines.pop();
    for (const event of lines.map((line) => JSON.parse(line))) {
      if (event.error) throw new Error(event.error.message);
      if (event.groundings) return event;
      onText(event.text);
    }
  }
  throw new Error("The answer broke off.");
}
