// Controls that run entirely in the browser, so that a late reply can never overwrite them.

/** Put this text into the form's main input, and submit the form. */
function fillAndSubmit(form, text) {
  const input = form.querySelector(".main-input");
  input.value = text;
  input.dispatchEvent(new Event("input", { bubbles: true }));
  form.requestSubmit(form.querySelector("[type=submit]"));
}

// The example buttons, and "random", which picks from those already fetched.
document.addEventListener("click", ({ target }) => {
  const { form, dataset } = target.closest("[data-fill], [data-random]") ?? {};
  if (!form) return;
  if ("fill" in dataset) return fillAndSubmit(form, dataset.fill);
  const current = form.querySelector(".main-input").value;
  const others = [...form.querySelectorAll("data")].filter(({ value }) => value !== current);
  if (others.length) fillAndSubmit(form, others[Math.floor(Math.random() * others.length)].value);
});

// A button that fills in a sum of two random numbers with this many digits.
document.addEventListener("click", ({ target }) => {
  if (!target.matches("[data-random-digits]")) return;
  const sampleDigit = (low) => low + Math.floor(Math.random() * (10 - low));
  const length = Number(target.dataset.randomDigits);
  const sampleNumber = () => Array.from({ length }, (_, i) => sampleDigit(i ? 0 : 1)).join("");
  fillAndSubmit(target.form, `${sampleNumber()} + ${sampleNumber()}`);
});

// Enter submits, even in a textarea. Shift-Enter breaks the line.
document.addEventListener("keydown", (event) => {
  const { target, key, shiftKey, isComposing } = event;
  if (!target.matches("textarea.main-input") || key !== "Enter" || shiftKey || isComposing) return;
  event.preventDefault();
  target.form.requestSubmit(target.form.querySelector("[type=submit]"));
});

// An element with data-value-of="NAME" shows the value of its form's slider NAME.
document.addEventListener("input", ({ target }) => {
  if (target.type !== "range") return;
  for (const element of target.form.querySelectorAll(`[data-value-of="${target.name}"]`)) {
    element.textContent = target.value;
  }
});

// Typing a composition problem, such as "a2 id c4 d1 e3 : 381904" or "c20a113", sets the function menus.
document.addEventListener("input", ({ target }) => {
  if (!target.matches(".main-input")) return;
  const menus = target.form.querySelectorAll("[data-function]");
  const typed = target.value.toLowerCase().split(":")[0].trim();
  const words = typed.match(/[ ,]/.test(typed) ? /[^ ,]+/g : /[a-z]?./g) ?? [];
  if (words.length !== menus.length) return;
  menus.forEach((menu, slot) => {
    const name = /^\d+$/.test(words[slot]) ? menu.dataset.function + words[slot] : words[slot];
    menu.value = /^[a-z]0$/.test(name) ? "id" : name;
  });
});

// Choosing a function from a menu rewrites the problem.
document.addEventListener("change", ({ target }) => {
  if (!target.matches("[data-function]")) return;
  const menus = [...target.form.querySelectorAll("[data-function]")];
  const words = menus.map((menu) => menu.value || "id");
  const digits = target.form.querySelector(".main-input").value.split(":").at(-1).trim();
  fillAndSubmit(target.form, `${words.join(" ")} : ${digits}`);
});

// A card's hidden field lists the heads that are off, as in "MODEL:1.4 2.1". Its checkboxes mirror it.
function getSwitchField(group) {
  return group.closest("details").querySelector(`[name="${group.dataset.switches}"]`);
}

document.addEventListener("change", ({ target }) => {
  const group = target.closest("[data-switches]");
  if (!group) return;
  const field = getSwitchField(group);
  const heads = [...group.querySelectorAll("input:not(:checked)")].map((box) => box.value);
  field.value = heads.length ? `${group.dataset.model}:${heads.join(" ")}` : "";
  field.dispatchEvent(new Event("change", { bubbles: true }));
});

for (const type of ["slotfill", "input"]) {
  document.addEventListener(type, ({ target }) => {
    if (target.type === "checkbox") return; // its change event has yet to update the field
    for (const group of target.closest(".switches")?.querySelectorAll("[data-switches]") ?? []) {
      const [, model, heads] = getSwitchField(group).value.match(/(.*):(.*)/) ?? [];
      const ablatedHeads = model === group.dataset.model ? heads.split(" ") : [];
      for (const box of group.querySelectorAll("input")) box.checked = !ablatedHeads.includes(box.value);
    }
  });
}

// A button that chooses from its panel's menu, as each finding on the Results tab has.
document.addEventListener("click", ({ target }) => {
  if (!target.matches("[data-choose]")) return;
  const menu = target.closest("request-panel").querySelector("select");
  menu.value = target.dataset.choose;
  menu.dispatchEvent(new Event("change", { bubbles: true }));
  menu.scrollIntoView();
  menu.focus();
});

// Scroll a <details> element into view when it opens.
document.addEventListener("click", ({ target }) => {
  const details = target.closest("summary")?.parentElement;
  if (details?.open === false) setTimeout(() => details.scrollIntoView({ block: "nearest" }));
});

// A tooltip that, unlike a title, also shows on a tap and on keyboard focus.
const tooltip = Object.assign(document.createElement("div"), { role: "tooltip", hidden: true });

function updateTooltip({ target }) {
  const source = target.closest?.("[data-tooltip]");
  tooltip.hidden = !source;
  if (!source) return;
  source.closest("request-panel").append(tooltip);
  tooltip.textContent = source.dataset.tooltip;
  tooltip.style.left = "0";
  const { left, width, top, bottom } = source.getClientRects()[0];
  const maxLeft = document.documentElement.clientWidth - tooltip.offsetWidth - 4;
  const centredLeft = left + (width - tooltip.offsetWidth) / 2;
  tooltip.style.left = `${Math.max(4, Math.min(centredLeft, maxLeft))}px`;
  const above = top - tooltip.offsetHeight - 4;
  tooltip.style.top = `${above < 0 ? bottom + 4 : above}px`;
}

for (const type of ["pointerover", "click", "focusin", "scroll"]) {
  document.addEventListener(type, updateTooltip);
}
