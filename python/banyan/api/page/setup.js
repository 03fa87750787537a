// The Setup panel, as the fields of a chat request.

import { byId, showFault } from "./dom.js";
import { remember, rememberField } from "./saved.js";
import { parseTools } from "./tools.js";

const value = (id) => byId(id).value;

let hasChosenToolUse = false;

/** With `needsCall`, the reply must call a tool, as long as the tools are still the example's. */
export function requestFor(messages, needsCall) {
  const body = { messages };
  if (value("system").trim()) body.messages = [{ role: "system", content: value("system") }, ...messages];
  if (value("temperature")) body.temperature = Number(value("temperature"));
  if (value("max-tokens")) body.max_tokens = Number(value("max-tokens"));
  if (value("thinking")) {
    const on = value("thinking") === "true";
    body.chat_template_kwargs = { enable_thinking: on, thinking: on };
  }
  const tools = value("tool-choice") ? parseTools(value("tools")) : [];
  if (tools.length) {
    body.tools = tools;
    body.tool_choice = value("tool-choice");
    if (needsCall && value("tools") === byId("tools").defaultValue) body.tool_choice = "required";
    // If a call were required after a result as well, the model could never answer.
    if (messages.at(-1).role === "tool") body.tool_choice = "auto";
  }
  return body;
}

export function turnToolsOn() {
  byId("tool-choice").value ||= "auto";
  describeTools();
}

function describeTools() {
  byId("tools-off").hidden = Boolean(value("tool-choice"));
  try {
    parseTools(value("tools"));
    showFault(byId("tools-fault"), null);
  } catch (error) {
    showFault(byId("tools-fault"), error);
  }
}

export function startSetup() {
  byId("setup").querySelectorAll("input, select, textarea").forEach(rememberField);
  hasChosenToolUse = remember("has-chosen-tool-use", () => hasChosenToolUse) ?? false;
  describeTools();
  byId("tool-choice").addEventListener("change", () => {
    hasChosenToolUse = true;
    describeTools();
  });
  byId("tools").addEventListener("input", () => (hasChosenToolUse ? describeTools() : turnToolsOn()));
}
