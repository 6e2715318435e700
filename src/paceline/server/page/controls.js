// The page around the chat: the message box, the settings, the model and the notices.

import { describeServer } from "./api.js";
import { $, button, element } from "./dom.js";
import * as storage from "./storage.js";
import { legendItem } from "./tints.js";
import { picture } from "./turn.js";

const POLL_MILLISECONDS = 1500;
// Each request has all the pictures of its chat, so a large file is scaled down to more pixels than
// most vision encoders take.
const LARGE_PICTURE_BYTES = 2 ** 20;
const MAX_PICTURE_SIDE = 2048;

/** The chosen model, as far as the server has described it. */
export let model = {};
let pictures = [];
let latestRefresh = 0;

/** Show a notice until it is dismissed, or undone by calling `undo`. */
export function notify(text, undo) {
  if (!undo && [...$("notice").children].some((row) => row.firstChild.textContent === text)) return;
  const row = element("div", {}, element("span", {}, text));
  if (undo) row.append(button("Undo", "undo", undo));
  row.append(button("Dismiss", "dismiss", null));
  row.onclick = (event) => event.target.matches("button") && row.remove();
  $("notice").prepend(row);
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
  if (!server.error && document.activeElement === $("key")) $("prompt").focus();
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

function readAsUrl(file) {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.onloadend = () => resolve(reader.result);
    reader.readAsDataURL(file);
  });
}

async function scaleDown(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, MAX_PICTURE_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const context = element("canvas", { width, height }).getContext("2d");
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height); // JPEG has no transparency.
  context.drawImage(bitmap, 0, 0, width, height);
  return context.canvas.toDataURL("image/jpeg", 0.9);
}

async function attach(files) {
  for (const file of [...files]) {
    if (!model.takesImages) return notify("This model takes only text.");
    if (!file.type.startsWith("image/")) return notify(`${file.name} is not a picture.`);
    const url = await (file.size > LARGE_PICTURE_BYTES ? scaleDown(file) : readAsUrl(file)).catch(() => null);
    if (!url) return notify(`This browser cannot read ${file.name}. Save it as JPEG or PNG.`);
    showPictures([...pictures, url]);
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
