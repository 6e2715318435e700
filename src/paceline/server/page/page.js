// The chat page: the list of chats, the one that is open, and the one reply that may be running.

import { addTurn, generate, hasOutput, newChat, newReply, PAGE_CLOSED, pathTo, showVersion, title } from "./chat.js";
import * as controls from "./controls.js";
import { $, button, element, ScrollFollower } from "./dom.js";
import * as storage from "./storage.js";
import { isSendKey, TurnView } from "./turn.js";

// The time between the redraws, and the saves, of a running reply. The browser often shares its cores
// with the model, so it does not draw every frame. The values are judgement.
const DRAW_MILLISECONDS = 60;
const SAVE_MILLISECONDS = 1000;

const chats = new Map();
const otherTabs = new BroadcastChannel("paceline");
const follower = new ScrollFollower($("log"), $("turns"));
let chat = newChat();
let views = new Map(); // by turn
let running = null; // { chat, turn, reply, controller }

async function save(changed, { tellsOtherTabs = true } = {}) {
  if (!chats.has(changed.id)) return false; // It was deleted during its reply.
  const isStored = await controls.store(() => storage.write("chats", changed.id, changed));
  if (isStored && tellsOtherTabs) otherTabs.postMessage(changed.id);
  return isStored;
}

function showList() {
  const newestFirst = [...chats.values()].sort((first, second) => second.updated - first.updated);
  const item = (each) => {
    const link = button(title(each), "open", () => open(each));
    const remove = button("×", "delete", (event) => {
      if (event.detail < 2) deleteChat(each); // The second click of a double click is on the next chat.
    });
    link.ariaCurrent = each === chat;
    remove.ariaLabel = remove.title = "Delete this chat";
    return element("li", {}, link, remove);
  };
  $("chats").replaceChildren(...newestFirst.map(item));
}

/** Show the open chat's current versions. Turns that are on the page already stay as they are. */
function showTurns() {
  const turns = pathTo(chat, chat.last);
  for (const [turn, view] of views) if (!turns.includes(turn)) view.node.remove();
  views = new Map(turns.map((turn) => [turn, views.get(turn) ?? new TurnView(chat, turn, actions)]));
  for (const view of views.values()) if (!view.node.isConnected) $("turns").append(view.node);
}

function open(chosen) {
  chat = chosen;
  controls.remember("chat", chat.id);
  showTurns();
  showList();
  follower.follow();
  document.body.classList.remove("sidebar-open");
  $("prompt").focus();
}

function deleteChat(deleted) {
  if (running?.chat === deleted) running.controller.abort();
  chats.delete(deleted.id);
  controls.store(() => storage.remove("chats", deleted.id)).then(() => otherTabs.postMessage(deleted.id));
  const undo = () => {
    chats.set(deleted.id, deleted);
    save(deleted);
    open(deleted);
  };
  controls.notify(`Deleted “${title(deleted)}”.`, undo);
  open(deleted === chat ? newChat() : chat);
}

function setRunning(value) {
  running = value;
  document.body.classList.toggle("running", Boolean(running));
  $("send").ariaDisabled = Boolean(running);
  $("stop").hidden = !running;
}

/** Generate `reply`, which is a turn's own or its replay. */
async function run(turn, reply) {
  const owner = chat;
  setRunning({ chat: owner, turn, reply, controller: new AbortController() });
  views.get(turn)?.render();
  showTurns();
  $("prompt").focus();
  let drawTimer = 0;
  const draw = () => {
    drawTimer = 0;
    views.get(turn)?.update();
  };
  const saveTimer = setInterval(() => save(owner, { tellsOtherTabs: false }), SAVE_MILLISECONDS);
  const onChange = () => (drawTimer ||= setTimeout(draw, DRAW_MILLISECONDS));
  await generate(owner, turn, reply, running.controller.signal, onChange);
  clearInterval(saveTimer);
  const hadFocus = [document.body, $("stop")].includes(document.activeElement) && getSelection().isCollapsed;
  setRunning(null);
  draw();
  save(owner);
  if (hadFocus) $("prompt").focus();
  // The request may have loaded the model, or found that the server is gone or has changed.
  await controls.refreshModel();
  if (!reply.model.isLoaded && controls.model.isLoaded && controls.model.id === reply.model.id) {
    reply.model = controls.model;
    views.get(turn)?.render();
    save(owner);
  }
}

/** Start a reply to the turn that `makeTurn` returns, unless one is running or a setting is invalid. */
function ask(makeTurn) {
  const settings = !running && controls.readSettings();
  if (!settings) return;
  const turn = makeTurn();
  turn.reply = newReply(settings, controls.model);
  chat.updated = Date.now();
  chats.set(chat.id, chat);
  controls.remember("chat", chat.id);
  showList();
  run(turn, turn.reply);
  if (turn.index === chat.last) follower.follow();
  save(chat).then((isStored) => isStored && controls.storeDraft());
}

const actions = {
  isRunning: (reply) => running?.reply === reply,
  regenerate(turn) {
    ask(() => {
      const isOnlyAQuestion = !hasOutput(turn.reply) && !chat.turns.some((each) => each.parent === turn.index);
      return isOnlyAQuestion ? turn : addTurn(chat, turn.parent, turn.text, turn.pictures);
    });
  },
  setEdit(turn, text) {
    turn.edit = text;
    save(chat);
  },
  sendEdit(turn) {
    if (!turn.edit.trim() && !turn.pictures.length) return;
    ask(() => {
      const edited = addTurn(chat, turn.parent, turn.edit, turn.pictures);
      turn.edit = null;
      return edited;
    });
  },
  // A replay never runs beside its reply: in one batch, both would have the same speed.
  replay(turn) {
    if (running) return;
    const { settings, model, status, timings } = turn.reply;
    if (!model.id && controls.model.name !== model.name) {
      return controls.notify(`This reply is from ${model.name}, which the server no longer has. Regenerate it first.`);
    }
    const max_tokens = status === "stop" ? settings.max_tokens : timings.predicted_n;
    turn.replay = newReply({ ...settings, max_tokens, "speculative.n_max": 0 }, model);
    if (turn.index !== chat.last) follower.hold();
    run(turn, turn.replay);
  },
  showVersion(turn) {
    showVersion(chat, turn);
    showTurns();
    views.get(turn).buttons.scrollIntoView({ block: "nearest" });
    follower.hold();
    save(chat);
  },
};

function send() {
  const { text, pictures } = controls.readDraft();
  $("prompt").focus();
  if (!text && !pictures.length) return;
  ask(() => {
    controls.clearDraft();
    return addTurn(chat, chat.last, text, pictures);
  });
}

/** Take over a chat that another tab has changed or deleted, so that a later save keeps that. */
async function adopt({ data: id }) {
  const stored = await storage.read("chats", id);
  if (running?.chat.id === id) {
    if (!stored || stored.updated === running.chat.updated) return;
    // Both tabs have added to it, so this tab's becomes a chat of its own.
    running.chat.id = newChat().id;
    chats.set(running.chat.id, running.chat);
    controls.remember("chat", chat.id);
    save(running.chat);
  }
  for (const { index, edit } of chats.get(id)?.turns ?? []) if (stored?.turns[index]) stored.turns[index].edit ??= edit;
  if (stored) chats.set(id, stored);
  else chats.delete(id);
  if (id === chat.id) {
    chat = stored ?? newChat();
    showTurns();
  }
  showList();
}

await controls.setUpControls();
controls.refreshModel();
for (const stored of await storage.readAll("chats").catch(() => [])) chats.set(stored.id, stored);
open(chats.get(storage.recall("chat")) ?? chat);

$("send").onclick = send;
$("stop").onclick = () => running?.controller.abort();
$("new").onclick = () => open(newChat());
$("menu").onclick = $("backdrop").onclick = () => document.body.classList.toggle("sidebar-open");
$("prompt").onkeydown = (event) => {
  if (!isSendKey(event)) return;
  event.preventDefault();
  send();
};
document.onkeydown = (event) => {
  if (event.key !== "Escape" || event.isComposing) return;
  running?.controller.abort();
  document.body.classList.remove("sidebar-open");
  $("explanation").parentElement.open = false;
};
$("turns").onclick = (event) => {
  if (event.target.matches("summary") && !running) follower.hold();
};
window.onbeforeunload = () => running?.controller.abort(PAGE_CLOSED); // It would look like a lost server.
window.onpagehide = () => running && save(running.chat);
otherTabs.onmessage = adopt;
$("send").disabled = false;
