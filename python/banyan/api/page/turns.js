// A turn has a `node` that shows it, and gives the `messages` that it adds to the conversation.

import { element, figure } from "./dom.js";

const button = (className, label, onclick) => element("button", { className, onclick }, label);

export class UserTurn {
  constructor(text, onEdit) {
    this.text = text;
    const edit = button("quiet when-idle", "Edit", () => onEdit(this));
    this.node = element("article", { className: "user" }, edit, element("p", { className: "text" }, text));
  }

  messages() {
    return [{ role: "user", content: this.text }];
  }
}

class Call {
  constructor(id, name) {
    Object.assign(this, { id, name });
    this.arguments = element("pre", { className: "code" });
    this.result = element("textarea", { className: "code", rows: 1, placeholder: "What the tool returns" });
    this.node = element(
      "section",
      { className: "call" },
      element("h3", {}, element("small", {}, "Tool call"), name),
      this.arguments,
      element("label", {}, element("small", {}, "Result"), this.result),
    );
  }
}

export class AssistantTurn {
  #calls = [];
  #reasoning = element("p", { className: "text" });
  #thoughts = element("details", { hidden: true, open: true }, element("summary", {}, "Reasoning"), this.#reasoning);
  #content = element("p", { className: "text answer" });
  #began = performance.now();
  #firstAt;
  #usage;
  #finish;

  node = element("article", { className: "assistant streaming" }, this.#thoughts, this.#content);

  add(chunk) {
    this.#usage = chunk.usage ?? this.#usage;
    const [choice] = chunk.choices;
    if (!choice) return;
    this.#firstAt ??= performance.now();
    this.#finish = choice.finish_reason;
    const { reasoning_content: reasoning, content, tool_calls: calls = [] } = choice.delta;
    if (reasoning) {
      this.#thoughts.hidden = false;
      this.#reasoning.append(reasoning);
    }
    if (content) this.#content.append(content);
    for (const { index, id, function: part } of calls) {
      if (id) {
        this.#calls[index] = new Call(id, part.name);
        this.node.append(this.#calls[index].node);
      }
      this.#calls[index].arguments.append(part.arguments ?? "");
    }
  }

  end(error, { onRetry, onResults }) {
    this.node.classList.remove("streaming");
    const stopped = error?.name === "AbortError";
    if (error && !stopped) this.node.append(element("p", { className: "fault", role: "alert" }, error.message));
    const facts = element("span", {}, stopped ? "Stopped" : this.#facts());
    const footer = element("footer", {}, facts, button("quiet when-idle", "Retry", () => onRetry(this)));
    if (this.#calls.length) footer.append(button("results when-idle", "Send results", () => onResults(this)));
    this.node.append(footer);
    this.#calls[0]?.result.focus({ preventScroll: true });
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

  messages() {
    const content = this.#content.textContent;
    if (!content && !this.#calls.length) return [];
    const calls = this.#calls.map(({ id, name, arguments: text }) => ({
      id,
      type: "function",
      function: { name, arguments: text.textContent },
    }));
    return [
      { role: "assistant", content, reasoning_content: this.#reasoning.textContent || null, tool_calls: calls },
      ...this.#calls.map(({ id, result }) => ({ role: "tool", tool_call_id: id, content: result.value })),
    ];
  }
}
