// Sends a reviewer's form without leaving the page, so that what was typed outlives any answer. It is only ever in
// this tab's memory, and nothing but a press of its button sends it.
{
  const forms = () => [...document.querySelectorAll("form[data-form]")];
  const parsed = async (response) => new DOMParser().parseFromString(await response.text(), "text/html");
  const isTick = (field) => field.type === "radio" || field.type === "checkbox";
  // A confirmation is given afresh each time.
  const fieldsOf = (form) =>
    [...form.querySelectorAll("input:not([type=hidden], [name=confirmed]), textarea, select")];
  const isChanged = (field) =>
    field.options ? [...field.options].some((option, place) => place && option.selected)
      : isTick(field) ? field.checked !== field.defaultChecked : field.value !== field.defaultValue;
  const isUnsent = (form) => "refused" in form.dataset || fieldsOf(form).some(isChanged);
  const user = forms()[0]?.dataset.user;
  let isBusy = false, isLeaving = false;

  const element = (tag, textContent, more) => Object.assign(document.createElement(tag), { textContent }, more);
  const problem = (text) => element("p", text, { className: "problem", role: "alert" });
  const problemIn = (page) => page.querySelector("[role=alert]")?.textContent ?? "";
  const reveal = (field) => {
    for (let fold = field; (fold = fold.parentElement?.closest("details")); ) fold.open = true;
  };

  // Beside the buttons, where the reader is looking. The focus leaves the button, so that a held key sends nothing.
  const tell = (form, message) => {
    form.querySelector(".problem, .recorded")?.remove();
    form.append(Object.assign(message, { tabIndex: -1 }));
    reveal(message);
    message.focus();
  };

  // Into the same form of the new page. A text that has no form there is shown, to be copied.
  const restore = (old, wasSent) => {
    const form = forms().find((one) => one.dataset.form === old.dataset.form);
    for (const field of fieldsOf(old).filter((one) => "refused" in old.dataset || isChanged(one))) {
      const isTwin = (one) => one.name === field.name && (!isTick(one) || one.value === field.value);
      const twin = form && fieldsOf(form).find(isTwin);
      if (twin) {
        const key = isTick(field) ? "checked" : field.type === "file" ? "files" : "value";
        twin[key] = field[key];
        if (isChanged(twin)) reveal(twin);
      } else if (field.type === "textarea" && field.value) {
        const lost = element("div", "Your text was not recorded, and its form is gone:", { className: "warning unsent" });
        lost.append(element("blockquote", field.value));
        document.querySelector("main h1").after(lost);
      }
    }
    // A label was chosen in view of the labels of that time, so a colleague's newer one must still stop it.
    if (form?.elements.seen && !wasSent) form.elements.seen.value = old.elements.seen.value;
    return form;
  };

  const show = async (response, sent) => {
    const text = await response.text(), page = new DOMParser().parseFromString(text, "text/html");
    if (!response.ok && ![409, 422].includes(response.status)) throw new Error(problemIn(page));
    const kept = forms().filter((form) => (form === sent ? !response.ok : isUnsent(form)));
    const formless = document.querySelectorAll(".unsent");
    if (response.redirected) history.replaceState(null, "", response.url);
    // The whole page, since the images and findings may have changed too. This runs its script anew.
    document.open();
    document.write(text);
    document.close();
    const heading = document.querySelector("main h1");
    heading.after(...formless);
    const restored = kept.map((form) => restore(form, form === sent))[kept.indexOf(sent)];
    let message = document.querySelector(response.ok ? ".recorded" : "[role=alert]");
    if (!message) heading.after((message = element("p", "Recorded.", { className: "recorded", role: "status" })));
    if (restored) tell(restored, message);
    else Object.assign(message, { tabIndex: -1 }).focus();
  };

  // With `page` as the server now gives it. The forms keep the revision that the reader saw.
  const resume = (page) => {
    if (page.querySelector("form[data-form]")?.dataset.user !== user) return false;
    const token = page.querySelector("[name=csrf]").value;
    for (const field of document.querySelectorAll("[name=csrf]")) field.value = token;
    return true;
  };

  // Hides the page behind a login. Anybody else's login discards it.
  const lock = async (form) => {
    const loginForm = async () => (await parsed(await fetch("/login"))).querySelector("form");
    const login = await loginForm(), cover = element("section", "", { className: "lock" });
    const why = "Nothing was recorded. Log in again here, and what you typed is back.";
    cover.append(element("h1", "Your session has ended"), element("p", why), login);
    document.body.append(cover);
    document.body.classList.add("locked");
    login.elements.login.focus();
    login.addEventListener("submit", (event) => attempt(event, login, async () => {
      const body = new URLSearchParams(new FormData(login));
      body.set("csrf", (await loginForm()).elements.csrf.value); // another tab may have changed the cookie
      body.set("next", location.pathname);
      const response = await fetch("/login", { method: "POST", body }), page = await parsed(response);
      login.elements.password.value = "";
      if (!response.ok) return tell(login, problem(problemIn(page)));
      if (!resume(page)) {
        isLeaving = true;
        document.body.replaceChildren();
        return location.replace(response.url);
      }
      cover.remove();
      document.body.classList.remove("locked");
      tell(form, problem("You are logged in again. Nothing was recorded yet: check the form, and send it again."));
    }));
  };

  const send = async (form, button) => {
    const isUpload = form.enctype === "multipart/form-data";
    const isOwn = async () => resume(await parsed(await fetch(location.pathname)));
    if (isUpload && !(await isOwn())) return lock(form); // a refused upload may be cut off without an answer
    const fields = new FormData(form);
    if (button?.name) fields.set(button.name, button.value);
    const body = isUpload ? fields : new URLSearchParams(fields);
    const response = await fetch(form.action, { method: "POST", body });
    if (response.status !== 401 && response.status !== 403) return show(response, form);
    if (!(await isOwn())) return lock(form);
    tell(form, problem("You have logged in again since this page was opened. Nothing was recorded yet: send it again."));
  };

  const attempt = async (event, form, work) => {
    event.preventDefault();
    if (isBusy) return;
    isBusy = true;
    form.ariaBusy = "true";
    try {
      await work();
    } catch (error) {
      const why = error instanceof TypeError || !error.message ? "The node did not answer." : error.message;
      tell(form, problem(`${why} What you typed is still here, and sending it again records it only once.`));
    } finally {
      isBusy = false;
      form.ariaBusy = null;
    }
  };

  for (const form of forms()) {
    form.addEventListener("submit", (event) => attempt(event, form, () => send(form, event.submitter)));
    form.addEventListener("keydown", (event) => event.key === "Enter" && isTick(event.target) && event.preventDefault());
    // The second half of a double click may land on the page that the first one brought.
    form.addEventListener("click", (event) => event.detail > 1 && event.target.closest("button") && event.preventDefault());
  }
  if (user) addEventListener("beforeunload", (event) => !isLeaving && forms().some(isUnsent) && event.preventDefault());
}
