// The client side of panel.py. Templates can use these attributes inside a <request-panel>:
//
//   name            a field; its value is sent when its form is submitted...
//   data-live       ...or, with this, as soon as it changes
//   button[name]    a field too, which each click sets to a new random number. The URL holds
//                   that of a submit button, so a view can use it as a seed
//   data-view       with data-slot: a slot of that view. With role=status: its progress or error
//   data-stop       a button that aborts the requests of the views that it lists
//   data-cancel     a button that copies the named button's value to the field "cancel", for a
//                   view that must send a last reply when it is stopped
//   data-retry      a button that sends the failed requests again
//   data-stopped    the text that an element shows once its view has been stopped...
//   data-failed     ...or once its connection has been lost
//   data-scroll-to  on a form, a button or a live field: the slot to bring into view

// Gradio's HTTP API, below whatever path the page is served at.
const API_URL = `${location.pathname.replace(/\/?$/, "/")}gradio_api/call/`;
const VISITOR_TOKEN = crypto.getRandomValues(new Uint32Array(4)).join("-");
const STATUS_MESSAGES = {
  waiting: "Working…",
  streaming: "Working…",
  failed: "The server is busy or cannot be reached.",
};

/** One call of a view. Its state goes from waiting to streaming, and ends as done, stopped,
 * replaced, rejected (invalid input) or failed (can be retried). `error` is the server's message. */
class ViewRequest {
  state = "waiting";

  constructor(endpoint, values, onReply, onStateChange) {
    Object.assign(this, { values, onReply, onStateChange });
    this.send(endpoint).catch(() => this.end("failed"));
  }

  get busy() {
    return this.state === "waiting" || this.state === "streaming";
  }

  async send(endpoint) {
    const response = await fetch(API_URL + endpoint, {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ data: [this.values] }),
    });
    if (response.status === 413) return this.handleReply({ error: "That text is far too long." });
    if (!response.ok) throw new Error(response.statusText);
    // The server ends the work when this stream closes, so even a replaced request opens it.
    const stream = new EventSource(`${API_URL}${endpoint}/${(await response.json()).event_id}`);
    stream.onopen = () => {
      if (this.busy) this.stream = stream;
      else stream.close();
    };
    stream.onerror = () => {
      stream.close();
      this.end("failed");
    };
    stream.addEventListener("generating", (event) => this.handleReply(JSON.parse(event.data)[0]));
    stream.addEventListener("complete", () => this.end("done"));
  }

  handleReply(reply) {
    if (!this.busy) return;
    this.error = reply.error;
    if (this.error) return this.end(reply.retryable ? "failed" : "rejected");
    this.onReply(reply.slots, this.hasReplied);
    Object.assign(this, { state: "streaming", hasReplied: true });
    if (this.stopRequested) this.end("stopped");
    else this.onStateChange();
  }

  /** Stop, but only after the first reply, or the slots would still show an older request's. */
  stop() {
    if (this.state === "waiting") this.stopRequested = true;
    else this.end("stopped");
  }

  end(state) {
    if (!this.busy) return;
    this.state = state;
    this.stream?.close();
    this.onStateChange();
  }
}

/** Calls each view when its inputs change, and puts the replies into its slots. */
class RequestPanel extends HTMLElement {
  requests = {}; // the latest request of each view
  slotHtml = new WeakMap(); // the HTML last written to each slot

  connectedCallback() {
    if (this.views) return;
    this.views = JSON.parse(this.dataset.views);
    this.submitted = { visitor: VISITOR_TOKEN, ...this.readFields(this) };
    this.defaults = this.readUrlFields();
    this.emitEvent("panelconnect");
    const handlers = {
      click: this.onClick,
      submit: this.onSubmit,
      change: this.onChange,
      toggle: this.onChange,
      input: this.updateStatus,
    };
    for (const [type, handler] of Object.entries(handlers)) {
      const listener = (event) => this.ownsElement(event.target) && handler.call(this, event);
      this.addEventListener(type, listener, { capture: true });
    }
    // Nothing is requested, and so no model is loaded, until the panel's tab is opened.
    const observer = new ResizeObserver(() => {
      if (!this.offsetWidth) return;
      observer.disconnect();
      this.submit({});
    });
    observer.observe(this);
  }

  disconnectedCallback() {
    for (const request of Object.values(this.requests)) request.stop();
  }

  /** Return whether an element belongs to this panel, and not to one nested inside it. */
  ownsElement(element) {
    return element.closest("request-panel") === this;
  }

  findAll(selector, root = this) {
    return [...root.querySelectorAll(selector)].filter((element) => this.ownsElement(element));
  }

  findSlots(view) {
    return this.findAll(`[data-slot][data-view="${view}"]`);
  }

  readFields(root, filter = "") {
    const fields = this.findAll(`[name]:not(button, [type=radio]:not(:checked))${filter}`, root);
    return Object.assign({}, ...fields.map(readField));
  }

  /** Return the fields that the URL may hold. None of them starts work that needs a click. */
  readUrlFields() {
    const views = Object.values(this.views).filter(({ waitFor }) => !waitFor);
    const names = views.flatMap(({ inputs }) => inputs);
    const fields = names.filter((name) => !this.querySelector(`button[type=button][name="${name}"]`));
    return Object.fromEntries(fields.map((name) => [name, this.submitted[name] ?? ""]));
  }

  /** Set a field and record its value. A menu ignores a value that it does not offer. */
  setField(name, value) {
    const fields = this.findAll(`[name="${name}"]:not(button, [data-slot] *)`);
    for (const field of fields) {
      if (field.matches("details")) field.open = Boolean(value);
      else if (field.type === "radio") field.checked ||= field.value === value;
      else if (!field.options || [...field.options].some((option) => option.value === value)) field.value = value;
      field.dispatchEvent(new Event("input", { bubbles: true }));
    }
    this.submitted[name] = fields.length ? this.readFields(this)[name] : value;
  }

  emitEvent(type, element = this) {
    element.dispatchEvent(new Event(type, { bubbles: true }));
  }

  onClick(event) {
    const button = event.target.closest("button");
    for (const view of button?.dataset.stop?.split(" ") ?? []) this.requests[view]?.stop();
    if (button?.dataset.cancel) this.submit({ cancel: this.submitted[button.dataset.cancel] });
    if (button?.matches("[data-retry]")) this.submit({ ...this.submitted });
    if (!button?.name) return;
    if (event.detail > 1) event.preventDefault(); // the second half of a double click
    else if (button.type === "button") this.submitEdit(makeClickValue(button), button.dataset.scrollTo);
  }

  onSubmit(event) {
    event.preventDefault();
    const form = event.target;
    const values = this.readFields(form);
    const button = form.querySelector("[type=submit][name]");
    // Submitting the same values again must not restart a request that is still running.
    const unchanged = Object.keys(values).every((name) => this.submitted[name] === values[name]);
    if (button && !(unchanged && this.isBusyWith(button))) {
      Object.assign(values, makeClickValue(button));
    }
    this.submitEdit(values, event.submitter && form.dataset.scrollTo);
  }

  /** Return whether a previous click of this button still has a request running. */
  isBusyWith(button) {
    const click = this.submitted[button.name];
    if (!click || click === this.submitted.cancel) return false;
    return Object.entries(this.requests).some(
      ([view, request]) => request.busy && this.views[view].inputs.includes(button.name),
    );
  }

  onChange({ target }) {
    if (!target.matches("[data-live]")) return;
    const values = target.form ? this.readFields(target.form) : readField(target);
    this.submitEdit(values, target.open !== false && target.dataset.scrollTo);
  }

  /** Submit a visitor's edit, and emit "panelchange" if it changes a URL field. */
  submitEdit(values, scrollTo) {
    const isNew = (name) => name in this.defaults && values[name] !== this.submitted[name];
    const changesUrl = Object.keys(values).some(isNew);
    this.submit(values, scrollTo);
    if (changesUrl) this.emitEvent("panelchange");
  }

  /** Record these field values, and call each view whose inputs they change. A view that
   * failed is called again only if they include one of its inputs. */
  submit(changes, scrollTo) {
    Object.assign(this.submitted, changes);
    for (const [view, { inputs, waitFor }] of Object.entries(this.views)) {
      const values = inputs.map((name) => this.submitted[name] ?? "");
      const last = this.requests[view];
      const retry = last?.state === "failed" && (!inputs.length || inputs.some((name) => name in changes));
      const upToDate = !retry && last?.values.every((value, i) => value === values[i]);
      if (upToDate || (waitFor && !this.submitted[waitFor])) continue;
      last?.end("replaced");
      this.requests[view] = new ViewRequest(
        `${this.dataset.name}-${view}`,
        values,
        (slots, isUpdate) => this.fillSlots(view, slots, isUpdate),
        () => this.updateStatus(),
      );
    }
    this.scrollTarget = scrollTo && this.findAll(`[data-slot="${scrollTo}"]`)[0];
    this.updateStatus();
  }

  /** Write a reply. `isUpdate` marks a request's later replies, which patch the existing nodes. */
  fillSlots(view, htmlByName, isUpdate = false) {
    for (const slot of this.findSlots(view)) {
      const html = htmlByName[slot.dataset.slot];
      if (html === undefined || html === this.slotHtml.get(slot)) continue;
      const focusedName = slot.contains(document.activeElement) && document.activeElement.name;
      this.slotHtml.set(slot, html);
      if (isUpdate) patchChildren(slot, Object.assign(document.createElement("template"), { innerHTML: html }).content);
      else slot.innerHTML = html;
      this.emitEvent("slotfill", slot);
      if (focusedName) slot.querySelector(`select[name="${focusedName}"]`)?.focus();
      slot.querySelector("a[download]")?.click();
    }
  }

  /** Mark each slot with its request's state, and as stale if its inputs have been edited since. */
  updateStatus() {
    const typed = this.readFields(this, ":not([data-live])");
    for (const [view, { state, busy, values, hasReplied, error }] of Object.entries(this.requests)) {
      const { inputs } = this.views[view];
      const stale = inputs.some((name, i) => name in typed && typed[name] !== values[i]);
      for (const slot of this.findSlots(view)) {
        Object.assign(slot.dataset, { state, stale });
        slot.ariaBusy = busy;
        if (busy || state === "done" || state === "replaced") continue;
        this.showEndText(slot, state, error);
        // Clear the slot, which still holds the response to a previous request.
        if (!hasReplied && !slot.matches(".keep")) this.fillSlots(view, { [slot.dataset.slot]: "" });
      }
    }
    for (const status of this.findAll("[role=status][data-view]")) this.showStatus(status);
    if (this.scrollTarget && this.scrollTarget.dataset.state !== "waiting") {
      const { view, state } = this.scrollTarget.dataset;
      const [status] = this.findAll(`[role=status][data-view~="${view}"]`);
      const target = state === "rejected" || state === "failed" ? status : this.scrollTarget;
      target.scrollIntoView({ block: "nearest" });
      this.scrollTarget = null;
    }
  }

  showStatus(status) {
    const views = status.dataset.view.split(" ");
    const requests = views.flatMap((view) => this.requests[view] ?? []);
    const failure = requests.find(({ state, error }) => error || state === "failed");
    const shown = failure ?? requests.find(({ busy }) => busy);
    const slots = views.flatMap((view) => this.findSlots(view));
    const stale = slots.some((slot) => slot.dataset.stale === "true");
    const staleText = stale ? status.dataset.staleMessage : "";
    const text = shown ? (shown.error ?? STATUS_MESSAGES[shown.state]) : staleText;
    status.dataset.state = shown?.state ?? "";
    if (status.textContent !== text) status.textContent = text;
  }

  /** Replace text such as "generating…", which no reply will now update. */
  showEndText(slot, state, error) {
    for (const element of slot.querySelectorAll("[data-failed]")) {
      const { stopped, failed } = element.dataset;
      element.replaceWith(error ? "stopped by an error" : state === "failed" ? failed : stopped);
      this.slotHtml.delete(slot);
    }
  }
}

/** Make the children of `target` equal to those of `source`. Nodes are reused where possible,
 * which preserves focus, text selection, scroll offsets and the browser's scroll anchor. */
function patchChildren(target, source) {
  const sourceNodes = [...source.childNodes];
  for (const node of [...target.childNodes].slice(sourceNodes.length)) node.remove();
  for (const [index, sourceNode] of sourceNodes.entries()) {
    const node = target.childNodes[index];
    if (!node) target.append(sourceNode);
    // A nested panel reads its fields only when it is connected, so it cannot be patched.
    else if (node.nodeName !== sourceNode.nodeName || node instanceof RequestPanel) node.replaceWith(sourceNode);
    else if (node instanceof Element) patchElement(node, sourceNode);
    else if (sourceNode.data.startsWith(node.data)) node.appendData(sourceNode.data.slice(node.length));
    else node.data = sourceNode.data;
  }
}

function patchElement(target, source) {
  for (const name of new Set([...target.getAttributeNames(), ...source.getAttributeNames()])) {
    const value = source.getAttribute(name);
    if (name === "open" || value === target.getAttribute(name)) continue; // the visitor sets "open"
    if (value === null) target.removeAttribute(name);
    else target.setAttributeNode(source.getAttributeNode(name).cloneNode());
  }
  patchChildren(target, source);
}

/** Return {name: value}. A <details> element is a field too, whose value is "open" or "". */
function readField(field) {
  const value = field.matches("details") ? (field.open ? "open" : "") : field.value;
  return { [field.getAttribute("name")]: value };
}

function makeClickValue(button) {
  return { [button.name]: String(Math.floor(Math.random() * 1e6)) };
}

customElements.define("request-panel", RequestPanel);
