// What every page gains from a script. Each works without it.
"use strict";

document.addEventListener("mouseover", ({ target }) => {
  if (target.matches?.("time[datetime]") && target.dateTime) {
    const style = { dateStyle: "full", timeStyle: "long" };
    target.title = new Date(target.dateTime).toLocaleString([], style);
  }
});

{
  // An arrow key changes a menu at each press, so only a pointer's choice sends the form.
  let isByKey = false;
  document.addEventListener("keydown", () => (isByKey = true));
  document.addEventListener("pointerdown", () => (isByKey = false));
  document.addEventListener("change", ({ target }) => {
    if (target.matches("[data-submits]") && !isByKey) target.form.requestSubmit();
  });
}

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  const isTyping = event.target.closest("input, textarea, select");
  if (event.key === "/" && search && !isTyping && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    search.select();
  }
});
