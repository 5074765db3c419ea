// Keeps a run's page up to date. It changes only the nodes that differ, so the reader's scroll,
// focus, selection and opened details stay as they are.
"use strict";

(() => {
  const root = document.getElementById("run");
  let timer, isAsking = false, failures = 0;

  function update(old, fresh) {
    if (old.nodeType !== Node.ELEMENT_NODE) {
      if (old.data !== fresh.data) old.data = fresh.data;
      return;
    }
    for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (name === "open" || value === old.getAttribute(name)) continue;
      if (value === null) old.removeAttribute(name);
      else old.setAttribute(name, value);
    }
    updateChildren(old, fresh);
  }

  // A node is the same as before if it has the same id, or with none is the next of its kind.
  function updateChildren(old, fresh) {
    const kindOf = (node) => `${node.nodeName}#${node.id ?? ""}`;
    const isText = (node) => node.nodeType === Node.TEXT_NODE;
    const unused = new Map();
    for (const node of [...old.childNodes].reverse()) {
      if (!unused.has(kindOf(node))) unused.set(kindOf(node), []);
      unused.get(kindOf(node)).push(node);
    }
    const pairs = [...fresh.childNodes].map((node) => [unused.get(kindOf(node))?.pop(), node]);
    for (const node of [...unused.values()].flat()) node.remove();
    let next = old.firstChild;
    for (const [kept, node] of pairs) {
      // To move an element would take its focus, so it is the text around it that gives way.
      while (kept && next && next !== kept && isText(next) && !isText(kept)) {
        const text = next;
        next = next.nextSibling;
        text.remove();
      }
      if (kept && kept === next) next = next.nextSibling;
      else old.insertBefore(kept ?? node, next);
      if (kept && !kept.isEqualNode(node)) update(kept, node);
    }
  }

  // When something comes or goes further up, what the reader sees must not move.
  function keepingPlace(change) {
    const topOf = (element) => element.getBoundingClientRect().top;
    const parts = scrollY > 0 ? [...root.querySelectorAll("li[id], #facts")] : [];
    const seen = parts
      .filter((part) => part.getBoundingClientRect().bottom > 0 && topOf(part) < innerHeight)
      .map((part) => [part, topOf(part)]);
    change();
    const [anchor, top] = seen.find(([part]) => part.isConnected) ?? [];
    if (anchor) scrollBy(0, topOf(anchor) - top);
  }

  async function look() {
    if (isAsking || document.hidden || !root.dataset.pace) return;
    clearTimeout(timer);
    isAsking = true;
    const began = performance.now();
    try {
      const response = await fetch(location.href, { signal: AbortSignal.timeout(30000) });
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      if (response.status === 404) return location.reload(); // The run was deleted.
      const fresh = page.getElementById("run");
      if (!fresh) throw new Error(`The server answered ${response.status}.`);
      keepingPlace(() => update(root, fresh));
      document.title = page.title;
      failures = 0;
    } catch {
      document.getElementById("stale").hidden = ++failures < 2;
    }
    isAsking = false;
    // A slow or failing server is asked less often.
    wait(Math.min(Math.max(5 * (performance.now() - began), 1000 * failures ** 2), 30000));
  }

  function wait(atLeast) {
    if (root.dataset.pace) timer = setTimeout(look, Math.max(1000 * root.dataset.pace, atLeast));
  }

  document.addEventListener("visibilitychange", look);
  wait(0);
})();
