// The Setup panel, as the fields of a chat request.

import { byId } from "./dom.js";

/** OpenAI's tools. A bare function is wrapped. */
function readTools() {
  let tools;
  try {
    tools = JSON.parse(byId("tools").value);
  } catch (error) {
    throw new Error(`The tools are not valid JSON: ${error.message}`);
  }
  if (!Array.isArray(tools)) throw new Error("The tools must be a JSON list.");
  return tools.map((tool) => (tool?.function ? tool : { type: "function", function: tool }));
}

export function requestFor(messages) {
  const value = (id) => byId(id).value;
  const body = { messages: value("system").trim() ? [{ role: "system", content: value("system") }, ...messages] : messages };
  if (value("temperature")) body.temperature = Number(value("temperature"));
  if (value("max-tokens")) body.max_tokens = Number(value("max-tokens"));
  if (value("thinking")) {
    const on = value("thinking") === "true";
    body.chat_template_kwargs = { enable_thinking: on, thinking: on };
  }
  if (value("tool-choice")) {
    body.tools = readTools();
    // If a call were required after a result as well, the model could never answer.
    body.tool_choice = messages.at(-1).role === "tool" ? "auto" : value("tool-choice");
  }
  return body;
}

export function startSetup() {
  byId("tools").addEventListener("input", () => {
    const fault = byId("tools-fault");
    try {
      readTools();
      fault.hidden = true;
    } catch (error) {
      Object.assign(fault, { hidden: false, textContent: error.message });
    }
  });
}
