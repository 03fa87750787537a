// A turn has a `node` that shows it, and gives the `messages` that it adds to the conversation. Its `state` is plain
// data, from which its class makes it again after a reload.

import { element, figure, showFault } from "./dom.js";

const button = (className, label, onclick) => element("button", { type: "button", className, onclick }, label);
const faultLine = () => element("p", { className: "fault", role: "alert", hidden: true });

export class UserTurn {
  #editor = element("textarea", { ariaLabel: "Edited text" });
  #editing;
  #shown;

  fault = faultLine();

  constructor({ text, edited = null, needsCall = false }, { onEdit }) {
    this.text = text;
    this.needsCall = needsCall;
    const edit = button("quiet when-idle", "Edit", () => {
      this.#setEditing(true);
      this.#editor.focus();
    });
    const cancel = button("quiet", "Cancel", () => this.#setEditing(false)); // the next Edit finds the text as it was left
    const save = button("primary when-idle", "Resend", () => onEdit(this, this.#editor.value));
    this.#shown = element("div", { className: "shown" }, edit, element("p", { className: "text", tabIndex: 0 }, text));
    this.#editing = element("div", { className: "editing" }, this.#editor, this.fault, element("footer", {}, cancel, save));
    this.#editor.value = edited?.text ?? text;
    this.node = element("article", { className: "user" }, this.#shown, this.#editing);
    this.#setEditing(edited?.isOpen ?? false);
  }

  get state() {
    const isOpen = !this.#editing.hidden;
    const edited = isOpen || this.#editor.value !== this.text ? { text: this.#editor.value, isOpen } : null;
    return { role: "user", text: this.text, edited, needsCall: this.needsCall };
  }

  messages() {
    return [{ role: "user", content: this.text }];
  }

  #setEditing(isOpen) {
    this.#editing.hidden = !isOpen;
    this.#shown.hidden = isOpen;
  }
}

class Call {
  #arguments = element("pre", { className: "code" });
  #result = element("textarea", { className: "code", rows: 1, placeholder: "What the tool returns" });
  #resultLabel = element("label", {}, element("small", {}, "Result"), this.#result);

  constructor({ id, name, arguments: text = "", result = "" }) {
    this.id = id;
    this.name = name;
    this.#arguments.append(text);
    this.#result.value = result;
    const title = element("h3", {}, element("small", {}, "Tool call"), name);
    this.node = element("section", { className: "call" }, title, this.#arguments, this.#resultLabel);
  }

  get state() {
    return { id: this.id, name: this.name, arguments: this.#arguments.textContent, result: this.#result.value };
  }

  get isWhole() {
    try {
      JSON.parse(this.#arguments.textContent);
      return true;
    } catch {
      return false;
    }
  }

  add(text) {
    this.#arguments.append(text);
  }

  end() {
    if (this.isWhole) return;
    this.#resultLabel.replaceWith(element("p", { className: "note" }, "This call was cut off, and is not sent back."));
  }
}

export class AssistantTurn {
  #calls = [];
  #reasoning = element("p", { className: "text" });
  #thoughts = element("details", { hidden: true, open: true }, element("summary", {}, "Reasoning"), this.#reasoning);
  #content = element("p", { className: "text answer" });
  #actions;
  #began = performance.now();
  #firstAt;
  #usage;
  #finish;
  #ending = { facts: "Stopped", failure: null }; // which is how a reload finds a reply that was streaming

  fault = faultLine();
  node = element("article", { className: "assistant streaming" }, this.#thoughts, this.#content);

  /** Without a state, the turn is about to stream. */
  constructor(state, actions) {
    this.#actions = actions;
    if (!state) return;
    this.#addText(state.reasoning, state.content);
    state.calls.forEach((call, index) => this.#addCall(index, call));
    this.#close(state.ending);
  }

  get state() {
    return {
      role: "assistant",
      reasoning: this.#reasoning.textContent,
      content: this.#content.textContent,
      calls: this.#calls.map((call) => call.state),
      ending: this.#ending,
    };
  }

  /** Whether the user has typed into it. */
  get hasResults() {
    return this.#calls.some((call) => call.state.result);
  }

  add(chunk) {
    this.#usage = chunk.usage ?? this.#usage;
    const [choice] = chunk.choices;
    if (!choice) return;
    this.#firstAt ??= performance.now();
    this.#finish = choice.finish_reason;
    this.#addText(choice.delta.reasoning_content, choice.delta.content);
    for (const { index, id, function: part } of choice.delta.tool_calls ?? []) {
      if (id) this.#addCall(index, { id, name: part.name });
      this.#calls[index].add(part.arguments ?? "");
    }
  }

  end(error) {
    if (error?.name === "AbortError") this.#close({ facts: "Stopped", failure: null });
    else this.#close({ facts: this.#facts(), failure: error ? { message: error.message } : null });
  }

  messages() {
    const { reasoning, content } = this.state;
    const calls = this.#calls.filter((call) => call.isWhole).map((call) => call.state);
    if (!content && !calls.length) return [];
    const message = { role: "assistant", content, reasoning_content: reasoning || null };
    if (calls.length) {
      message.tool_calls = calls.map(({ id, name, arguments: text }) => ({
        id,
        type: "function",
        function: { name, arguments: text },
      }));
    }
    return [message, ...calls.map(({ id, result }) => ({ role: "tool", tool_call_id: id, content: result }))];
  }

  #addText(reasoning, content) {
    if (reasoning) {
      this.#thoughts.hidden = false;
      this.#reasoning.append(reasoning);
    }
    if (content) this.#content.append(content);
  }

  #addCall(index, state) {
    this.#calls[index] = new Call(state);
    this.node.append(this.#calls[index].node);
  }

  #close(ending) {
    this.#ending = ending;
    this.node.classList.remove("streaming");
    for (const call of this.#calls) call.end();
    showFault(this.fault, ending.failure);
    const retry = button("quiet when-idle", "Retry", () => this.#actions.onRetry(this));
    const footer = element("footer", {}, element("span", {}, ending.facts), retry);
    if (this.#calls.some((call) => call.isWhole)) {
      footer.append(button("results when-idle", "Send results", () => this.#actions.onResults(this)));
    }
    this.node.append(this.fault, footer);
  }

  #facts() {
    if (!this.#usage) return "";
    const { prompt_tokens: prompt, completion_tokens: output, prompt_tokens_details: details } = this.#usage;
    const seconds = (performance.now() - this.#firstAt) / 1000;
    const facts = [
      `${figure(prompt)} in${details?.cached_tokens ? ` (${figure(details.cached_tokens)} cached)` : ""}`,
      `${figure(output)} out`,
      `${figure(this.#firstAt - this.#began)} ms to start`,
      seconds > 0.05 && output > 1 && `${figure((output - 1) / seconds)} tokens/s`,
      this.#finish === "length" && "cut off at the token limit",
    ];
    return facts.filter(Boolean).join(" · ");
  }
}
