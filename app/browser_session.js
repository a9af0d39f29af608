// Keep the visitor's token across reloads, so that the Train tab can restore their runs.
// sessionStorage belongs to one browser tab, and the token never enters the URL.

document.addEventListener("panelconnect", ({ target: { submitted } }) => {
  submitted.visitor = sessionStorage.randombodyVisitor ??= submitted.visitor;
});
