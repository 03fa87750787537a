// The conversation: its turns, and the one reply that may be streaming.

import { streamChat } from "./api.js";
import { byId } from "./dom.js";
import { requestFor } from "./setup.js";
import { AssistantTurn, UserTurn } from "./turns.js";

const NEAR_THE_END = 60; // pixels; a reader who has scrolled further up is left there

const turns = [];
let running = null;

/** Changes the page, and keeps its end in view if it was. */
function following(change) {
  const view = byId("scroller");
  const follows = view.scrollHeight - view.scrollTop - view.clientHeight < NEAR_THE_END;
  change();
  if (follows) view.scrollTop = view.scrollHeight;
}

function push(turn) {
  turns.push(turn);
  byId("turns").append(turn.node);
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
}

function keep(count) {
  for (const turn of turns.splice(count)) turn.node.remove();
}

function setRunning(controller) {
  running = controller;
  byId("chat").classList.toggle("busy", Boolean(running));
  byId("turns").ariaBusy = String(Boolean(running));
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

/** Answers the first `count` turns, and drops the others. */
async function reply(count) {
  keep(count);
  const messages = turns.flatMap((turn) => turn.messages());
  const turn = new AssistantTurn();
  push(turn);
  setRunning(new AbortController());
  let failure;
  try {
    for await (const chunk of streamChat(requestFor(messages), running.signal)) following(() => turn.add(chunk));
  } catch (error) {
    failure = error;
  }
  setRunning(null);
  const actions = { onRetry: () => reply(turns.indexOf(turn)), onResults: () => reply(turns.indexOf(turn) + 1) };
  following(() => turn.end(failure, actions));
}

function edit(turn) {
  keep(turns.indexOf(turn));
  byId("message").value = turn.text;
  byId("message").focus();
}

function send(text) {
  if (running || !text.trim()) return;
  byId("message").value = "";
  push(new UserTurn(text, edit));
  reply(turns.length);
}

export function startChat() {
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    send(byId("message").value);
  });
  byId("message").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send(event.target.value);
  });
  byId("stop").addEventListener("click", () => running?.abort());
  byId("clear").addEventListener("click", () => {
    running?.abort();
    keep(0);
  });
  for (const example of byId("welcome").querySelectorAll("button")) {
    example.addEventListener("click", () => {
      byId("tool-choice").value = example.dataset.toolChoice;
      send(example.textContent);
    });
  }
}
