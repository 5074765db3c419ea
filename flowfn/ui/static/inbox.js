// After an answer, follow the run until it rests. The flow may also refuse it, and ask again.
"use strict";

async function follow(pause) {
  const line = document.querySelector("#progress[data-follows]");
  if (!line) return;
  await new Promise((wake) => setTimeout(wake, pause));
  const response = document.hidden ? null : await fetch(line.dataset.follows).catch(() => null);
  if (response?.ok) {
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const now = page.querySelector("#progress");
    if (!now?.dataset.follows) return location.replace(line.dataset.follows);
    if (now.textContent !== line.textContent) line.replaceChildren(...now.childNodes);
  }
  follow(Math.min(pause * 1.5, 10000));
}

follow(400);
