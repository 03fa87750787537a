import { askForKey, call } from "./api.js";
import { startChat } from "./chat.js";
import { byId } from "./dom.js";
import { startLive } from "./live.js";
import { startSaving } from "./saved.js";
import { startSetup } from "./setup.js";

async function showModel() {
  try {
    const [model] = (await (await call("v1/models")).json()).data;
    byId("model").textContent = model.id;
    byId("model").title = `A context of ${model.max_model_len.toLocaleString("en")} tokens`;
  } catch {
    byId("model").textContent = ""; // the status light and the next reply say what is wrong
  }
}

const tabs = document.querySelectorAll("nav button");
for (const tab of tabs) {
  tab.addEventListener("click", () => {
    document.body.dataset.view = tab.dataset.view;
    for (const other of tabs) other.ariaPressed = String(other === tab);
  });
}
byId("change-key").addEventListener("click", async () => (await askForKey(false)) && showModel());

startSetup();
startChat();
startSaving();
startLive(showModel);
