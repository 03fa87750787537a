// The conversation: its turns, and the one reply that may be streaming.
//
// Nothing changes until the server has taken a request. So one that it refuses leaves the turns and the draft as they were.

import { openChat } from "./api.js";
import { byId, showFault } from "./dom.js";
import { remember, rememberField, save } from "./saved.js";
import { requestFor, turnToolsOn } from "./setup.js";
import { AssistantTurn, UserTurn } from "./turns.js";

const NEAR_THE_END = 60; // pixels; a reader who has scrolled further up is left there
const ACTIONS = { onEdit: resend, onRetry: retry, onResults: sendResults };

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
  byId("send").ariaDisabled = String(Boolean(running));
  byId("stop").hidden = !running;
}

/** Whether the turns from `count` on may go. The user is asked if there are any. */
function mayDropFrom(count) {
  const dropped = turns.length - count;
  if (!dropped) return true;
  return confirm(`This deletes the last ${dropped === 1 ? "turn" : `${dropped} turns`} of the chat. Go on?`);
}

/** Answers the first `count` turns and `question`, if there is one. A refusal is shown in `fault`. */
async function reply({ count, question, fault, onTaken }) {
  const history = question ? [...turns.slice(0, count), question] : turns.slice(0, count);
  const turn = new AssistantTurn(null, ACTIONS);
  setRunning(new AbortController());
  byId("message").focus();
  showFault(fault, null);
  let chunks;
  try {
    const messages = history.flatMap((earlier) => earlier.messages());
    chunks = await openChat(requestFor(messages, history.at(-1).needsCall), running.signal);
  } catch (error) {
    setRunning(null);
    if (error.name !== "AbortError") following(() => showFault(fault, error));
    return;
  }
  onTaken?.();
  keep(count);
  if (question) push(question);
  push(turn);
  await stream(turn, chunks);
}

async function stream(turn, chunks) {
  let failure;
  try {
    for await (const chunk of chunks) following(() => turn.add(chunk));
  } catch (error) {
    failure = error;
  }
  setRunning(null);
  following(() => turn.end(failure));
  save();
}

function resend(turn, text) {
  const count = turns.indexOf(turn);
  if (running || !text.trim() || !mayDropFrom(count + 1)) return;
  reply({ count, question: new UserTurn({ text }, ACTIONS), fault: turn.fault });
}

function retry(turn) {
  const count = turns.indexOf(turn);
  const replacesOnlyTheReply = turn === turns.at(-1) && !turn.hasResults;
  if (running || !(replacesOnlyTheReply || mayDropFrom(count))) return;
  reply({ count, fault: turn.fault });
}

function sendResults(turn) {
  const count = turns.indexOf(turn) + 1;
  if (running || !mayDropFrom(count)) return;
  reply({ count, fault: turn.fault });
}

function ask(state, onTaken) {
  if (running || !state.text.trim()) return;
  reply({ count: turns.length, question: new UserTurn(state, ACTIONS), fault: byId("message-fault"), onTaken });
}

function sendDraft() {
  const draft = byId("message");
  const text = draft.value;
  ask({ text }, () => {
    if (draft.value.startsWith(text)) draft.value = draft.value.slice(text.length); // the user may have typed on
  });
}

function startAfresh() {
  if (!mayDropFrom(0)) return;
  running?.abort();
  keep(0);
  showFault(byId("message-fault"), null);
}

export function startChat() {
  rememberField(byId("message"));
  for (const state of remember("turns", () => turns.map((turn) => turn.state)) ?? []) {
    push(state.role === "user" ? new UserTurn(state, ACTIONS) : new AssistantTurn(state, ACTIONS));
  }
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    sendDraft();
  });
  byId("composer").addEventListener("click", (event) => {
    if (!event.target.closest(".fault")) byId("message").focus();
  });
  byId("message").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    sendDraft();
  });
  byId("stop").addEventListener("click", () => running?.abort());
  byId("clear").addEventListener("click", startAfresh);
  for (const example of byId("welcome").querySelectorAll("button")) {
    example.addEventListener("click", () => {
      const needsCall = "needsCall" in example.dataset;
      if (needsCall) turnToolsOn();
      ask({ text: example.textContent, needsCall });
    });
  }
}
