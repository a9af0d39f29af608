// The URL holds the open tab and its panels' fields, as in
// ?tab=addition&addition.problem=1%2B2, so that a reload, Back and a shared link restore them.

const MAX_QUERY_CHARS = 6000; // proxies commonly refuse a request line of 8,000

function getUrlTab() {
  return new URLSearchParams(location.search).get("tab");
}

function getPanelTab(panel) {
  return panel.closest("[id^=tab-]").id.slice("tab-".length);
}

function getTabPanels(tab) {
  return [...document.querySelectorAll("request-panel")].filter(
    (panel) => panel.defaults && getPanelTab(panel) === tab,
  );
}

/** Add a history entry for this tab, with the fields that differ from their defaults. */
function saveUrlState(tab) {
  // Gradio's own parameters, such as __theme, start with underscores.
  const current = [...new URLSearchParams(location.search)];
  const query = new URLSearchParams([["tab", tab], ...current.filter(([key]) => key[0] === "_")]);
  for (const panel of getTabPanels(tab)) {
    for (const [name, defaultValue] of Object.entries(panel.defaults)) {
      const value = panel.submitted[name] ?? "";
      const fits = `${query}${encodeURIComponent(value)}`.length < MAX_QUERY_CHARS;
      if (value !== defaultValue && fits) query.set(`${panel.id}.${name}`, value);
    }
  }
  if (location.search !== `?${query}`) history.pushState(null, "", `?${query}`);
}

function restoreFields(panel) {
  const query = new URLSearchParams(location.search);
  for (const [name, defaultValue] of Object.entries(panel.defaults)) {
    panel.setField(name, query.get(`${panel.id}.${name}`) ?? defaultValue);
  }
}

// While it loads, Gradio selects the first tab, which must not replace the URL of a link.
let hasUserInput = false;
for (const type of ["click", "keydown"]) {
  document.addEventListener(type, () => (hasUserInput = true), { capture: true });
}

// panel.js sends the first two of these events, and app/page.py the third.
document.addEventListener("panelconnect", ({ target }) => restoreFields(target));
document.addEventListener("panelchange", ({ target }) => saveUrlState(getPanelTab(target)));
document.addEventListener("tabselect", ({ detail: tab }) => {
  if (hasUserInput && tab !== getUrlTab()) saveUrlState(tab);
});

addEventListener("popstate", () => {
  const firstPanel = document.querySelector("request-panel");
  for (const panel of getTabPanels(getUrlTab() ?? getPanelTab(firstPanel))) {
    restoreFields(panel);
    panel.submit({});
  }
});
