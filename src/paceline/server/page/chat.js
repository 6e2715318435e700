// A chat as plain data, which is stored as it is.
//
// A turn is a message of the user with its reply. Editing or regenerating adds a version of the
// turn, so the turns form a tree, and nothing is overwritten. `parent` is the index of the turn
// before, or -1, and `last` is the index of the last turn that is shown.

import { streamChat } from "./api.js";
import { emptyPassage, extend } from "./tints.js";

/** The reason with which to abort a reply that is to stay "running", and so show as interrupted. */
export const PAGE_CLOSED = new DOMException("The page was closed.", "AbortError");

export function newChat() {
  return { id: crypto.getRandomValues(new Uint32Array(2)).join("-"), updated: 0, turns: [], last: -1 };
}

export function title(chat) {
  return chat.turns[0].text.trim().slice(0, 80) || "A picture";
}

export function addTurn(chat, parent, text, pictures) {
  const turn = { index: chat.turns.length, parent, text, pictures, reply: null, replay: null, edit: null };
  chat.turns.push(turn);
  chat.last = turn.index;
  return turn;
}

/** The turns from the chat's first to the one at `index`. */
export function pathTo(chat, index) {
  const path = [];
  for (; index >= 0; index = chat.turns[index].parent) path.push(chat.turns[index]);
  return path.reverse();
}

export function versionsOf(chat, turn) {
  return chat.turns.filter((each) => each.parent === turn.parent);
}

/** Show a turn, followed by its newest continuation. */
export function showVersion(chat, turn) {
  chat.last = chat.turns.findLast((each) => pathTo(chat, each.index).includes(turn)).index;
}

/**
 * `status` is "running", a finish reason, "stopped", "refused" or "failed". `settings` and `model`
 * are those that the reply was asked with, and that a replay needs.
 */
export function newReply(settings, model) {
  return { settings, model, status: "running", thinking: emptyPassage(), answer: emptyPassage() };
}

export function hasOutput(reply) {
  return Boolean(reply.answer.text || reply.thinking.text);
}

/** Stream the reply to `turn` into `reply`, and call `onChange` after each event. */
export async function generate(chat, turn, reply, signal, onChange) {
  const { system, ...fields } = reply.settings;
  const messages = [...(system ? [{ role: "system", content: system }] : []), ...history(chat, turn)];
  try {
    for await (const event of streamChat({ ...fields, model: reply.model.id, messages }, signal)) {
      record(reply, event);
      onChange();
    }
  } catch (error) {
    if (signal.aborted) {
      if (reply.status === "running" && signal.reason !== PAGE_CLOSED) reply.status = "stopped";
    } else {
      reply.status = [400, 413].includes(error.status) && !hasOutput(reply) ? "refused" : "failed";
      reply.error = error.message;
    }
  }
}

function record(reply, { waiting, choices, drafters, timings, prompt_progress: progress, paceline }) {
  const { delta, finish_reason } = choices?.[0] ?? {};
  if (delta?.reasoning_content) extend(reply.thinking, delta.reasoning_content, drafters?.[0] ?? []);
  if (delta?.content) extend(reply.answer, delta.content, drafters?.[0] ?? []);
  if (progress) reply.progress = progress.processed / progress.total;
  if (paceline) reply.inexactReason = paceline.inexact_reason;
  reply.waiting = waiting;
  reply.timings = timings ?? reply.timings;
  reply.status = finish_reason ?? reply.status;
}

function history(chat, turn) {
  // A message that the server refused would get every later one refused too.
  const earlier = pathTo(chat, turn.parent).filter(({ reply }) => reply.status !== "refused");
  return [...earlier.flatMap((each) => [question(each), ...answer(each.reply)]), question(turn)];
}

function question({ text, pictures }) {
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
}

function answer({ answer, thinking }) {
  return answer.text ? [{ role: "assistant", content: answer.text, reasoning_content: thinking.text }] : [];
}
