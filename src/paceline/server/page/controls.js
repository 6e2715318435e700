// The page around the chat: the message box, the settings, the model and the notices.

import { describeServer } from "./api.js";
import { $, button, element } from "./dom.js";
import * as storage from "./storage.js";
import { legendItem } from "./tints.js";
import { picture } from "./turn.js";

const POLL_MILLISECONDS = 1500;
const MAX_PICTURE_MIB = 20; // In base64, that is most of what the server takes in one request.

/** The chosen model, as far as the server has described it. */
export let model = {};
let pictures = [];
let latestRefresh = 0;

export function notify(text, ...buttons) {
  const dismiss = button("Dismiss", "dismiss", () => $("notice").replaceChildren());
  $("notice").replaceChildren(element("span", {}, text), ...buttons, dismiss);
}

/** Run a write to the browser's storage, and tell the user if it fails. */
export async function store(write) {
  try {
    await write();
    return true;
  } catch (error) {
    notify(`This browser cannot store the chat (${error?.name}), so a reload would lose it. Delete old chats.`);
    return false;
  }
}

export const remember = (...values) => store(() => storage.remember(...values));

/** Ask the server about its model, and keep asking while it is loading or cannot be reached. */
export async function refreshModel() {
  const refresh = ++latestRefresh;
  const server = await describeServer(storage.recall("model")).catch((error) => ({ error }));
  if (refresh !== latestRefresh) return;
  $("status").textContent = server.error?.message ?? "";
  $("key-label").hidden = server.error?.status !== 401;
  if (!server.error) showModel(server);
  else if (server.error.status !== 401) setTimeout(() => refresh === latestRefresh && refreshModel(), POLL_MILLISECONDS);
}

function showModel({ models, model: described }) {
  model = described;
  $("models").replaceChildren(...models.map((id) => new Option(id, id, false, id === model.id)));
  $("models").hidden = !models.length;
  $("model").textContent = models.length ? "" : model.name;
  $("attach").hidden = !model.takesImages;
  $("temperature").placeholder = model.temperature ?? "default";
  $("length").placeholder = model.maxTokens >= 0 ? model.maxTokens : "no limit";
  $("speculation").hidden = !model.drafters?.length;
  $("legend").replaceChildren(...(model.drafters ?? []).map(legendItem));
  $("exactness").textContent = model.inexactReason
    ? `Here that can change a reply, because ${model.inexactReason}.`
    : "The reply is the same as without drafts, only sooner.";
}

/** The request's settings, or null after showing the user which one is invalid. */
export function readSettings() {
  if (!$("settings").checkValidity()) {
    document.body.classList.add("sidebar-open");
    $("settings").reportValidity();
    return null;
  }
  const number = (id) => ($(id).value ? $(id).valueAsNumber : undefined);
  // A replay needs the same seed. 31 bits avoid 2 ** 32 - 1, which asks for a random one.
  const seed = crypto.getRandomValues(new Uint32Array(1))[0] >>> 1;
  return { system: $("system").value.trim(), temperature: number("temperature"), max_tokens: number("length"), seed };
}

export function readDraft() {
  return { text: $("prompt").value.replace(/^\s*\n/, "").trimEnd(), pictures };
}

/** Empty the message box. The stored draft stays until `storeDraft`, when the chat has the message. */
export function clearDraft() {
  $("prompt").value = "";
  showPictures([]);
}

export function storeDraft() {
  remember("prompt", $("prompt").value);
  store(() => storage.write("draft", "pictures", pictures));
}

function showPictures(urls) {
  pictures = urls;
  const thumbnail = (url, index) => {
    const remove = () => {
      showPictures(pictures.toSpliced(index, 1));
      storeDraft();
    };
    return Object.assign(button(picture(url), "thumbnail", remove), { title: "Remove this picture" });
  };
  $("pictures").replaceChildren(...pictures.map(thumbnail));
}

async function attach(files) {
  for (const file of [...files]) {
    if (!model.takesImages) return notify("This model takes only text.");
    if (!file.type.startsWith("image/")) return notify(`${file.name} is not a picture.`);
    if (file.size > MAX_PICTURE_MIB * 2 ** 20) return notify(`${file.name} is larger than ${MAX_PICTURE_MIB} MiB.`);
    const reader = new FileReader();
    reader.readAsDataURL(file);
    await new Promise((resolve) => (reader.onloadend = resolve));
    if (reader.error) return notify(`${file.name} cannot be read.`);
    showPictures([...pictures, reader.result]);
    storeDraft();
  }
  $("prompt").focus();
}

export async function setUpControls() {
  for (const id of ["prompt", "system", "temperature", "length", "key"]) {
    $(id).value ||= storage.recall(id) ?? "";
    $(id).addEventListener("input", () => remember(id, $(id).value, { isSecret: id === "key" }));
  }
  $("tints").checked = storage.recall("tints") !== "false";
  document.body.classList.toggle("untinted", !$("tints").checked);
  $("tints").onchange = () => remember("tints", !document.body.classList.toggle("untinted"));
  $("settings").onsubmit = (event) => event.preventDefault();
  $("key").onchange = refreshModel;
  $("models").onchange = () => {
    model = { id: $("models").value };
    remember("model", model.id);
    refreshModel();
  };

  $("attach").onclick = () => $("file").click();
  $("file").onchange = () => attach($("file").files).then(() => ($("file").value = ""));
  $("prompt").onpaste = ({ clipboardData: { files, types } }) => {
    // Office programs put a picture of the copied text beside it.
    if (files.length && !types.includes("text/plain")) attach(files);
  };
  document.ondragover = (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  };
  document.ondrop = (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    attach(event.dataTransfer.files);
  };
  showPictures((await storage.read("draft", "pictures").catch(() => null)) ?? []);
}
