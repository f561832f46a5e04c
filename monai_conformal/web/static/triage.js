{
  // Triage fetches itself again. The header tells the server that nobody asked, so the session still runs out.
  const SECONDS = 20;
  const main = document.getElementById("refreshed")?.closest("main");
  let timer, busy = false;

  const warn = (text) => {
    const stale = document.getElementById("stale");
    stale.hidden = false;
    if (stale.textContent !== text) stale.textContent = text;
  };

  // No patient stays on a screen that nobody is logged in at.
  const end = () => {
    clearInterval(timer);
    timer = undefined;
    warn("Your session has ended, so this list is no longer shown. ");
    const stale = document.getElementById("stale");
    stale.append(Object.assign(document.createElement("a"), { href: location.pathname + location.search, textContent: "Log in again" }));
    main.replaceChildren(main.querySelector("h1"), stale);
  };

  // Only what differs is touched, so that the focus, a selection and the scroll position stay.
  const update = (old, fresh) => {
    const spare = [...old.childNodes];
    const kept = [...fresh.childNodes].map((node) => {
      const place = spare.findIndex((one) => (node.id ? one.id === node.id : one.isEqualNode(node) || isSameFrame(one, node)));
      if (place < 0) return node;
      const [own] = spare.splice(place, 1);
      if (!own.isEqualNode(node)) update(own, node);
      return own;
    });
    for (const node of spare) node.remove();
    kept.forEach((node, place) => {
      if (old.childNodes[place] !== node) old.insertBefore(node, old.childNodes[place] ?? null);
    });
  };
  const isSameFrame = (one, other) => one.nodeType === Node.ELEMENT_NODE && one.cloneNode().isEqualNode(other.cloneNode());

  const show = (fresh) => {
    const focused = document.activeElement;
    const section = focused.closest("main section")?.id;
    const link = focused.getAttribute("href");
    update(main, fresh);
    document.getElementById("stale").hidden = true;
    if (!section || document.activeElement === focused) return;
    // Its row has moved or gone. The focus follows the study, and never lands on another study's button.
    const same = focused.isConnected ? focused : link && main.querySelector(`a[href="${CSS.escape(link)}"]`);
    const next = same || document.getElementById(section) || main.querySelector("h1");
    if (!same) next.tabIndex = -1;
    next.focus({ preventScroll: true });
  };

  const refresh = async () => {
    if (busy || !timer) return;
    busy = true;
    try {
      const options = { headers: { "X-Unattended": "1" }, redirect: "manual", signal: AbortSignal.timeout(60_000) };
      const answer = await fetch(location.href, options);
      if (answer.type === "opaqueredirect" || answer.status === 401) return end();
      if (!answer.ok) throw new Error();
      show(new DOMParser().parseFromString(await answer.text(), "text/html").querySelector("main"));
    } catch {
      warn(`The node does not answer. This list is as of ${main.querySelector("#refreshed time").textContent}.`);
    } finally {
      busy = false;
    }
  };

  if (main) {
    // By the second click of a double click, the next study's button may stand in the same place.
    main.addEventListener("click", (event) => {
      if (event.detail > 1 && event.target.closest("button")) event.preventDefault();
    });
    timer = setInterval(refresh, SECONDS * 1000);
    document.addEventListener("visibilitychange", () => document.hidden || refresh());
  }
}
