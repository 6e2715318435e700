// Shows one reply: its thinking, its text, why it ended, and its speed.

import { hasOutput } from "./chat.js";
import { element } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { slice } from "./tints.js";

export class ReplyView {
  #wasThinking = false;

  /** `original` is given if `reply` is its replay. */
  constructor(reply, original) {
    this.reply = reply;
    this.original = original;
    this.summary = element("summary");
    this.fold = element("details", {}, this.summary, element("div", { className: "thinking markdown" }));
    const text = element("div", { className: "text markdown" });
    this.note = element("p", { className: "note", role: "status" });
    this.stats = element("p", { className: "stats" });
    this.node = element("section", { className: "answer" }, this.fold, text, this.note, this.stats);
    this.thinking = new MarkdownView(this.fold.lastChild, (...range) => slice(reply.thinking, ...range));
    this.answer = new MarkdownView(text, (...range) => slice(reply.answer, ...range));
  }

  /** `isRunning` is false for a reply whose status is "running" because its page was closed. */
  update(isRunning) {
    const { reply } = this;
    this.thinking.update(reply.thinking.text);
    this.answer.update(reply.answer.text);
    this.node.classList.toggle("streaming", isRunning);
    const isThinking = isRunning && !reply.answer.text;
    this.fold.hidden = !reply.thinking.text.trim();
    this.summary.textContent = isThinking ? "Thinking…" : "Thinking";
    if (isThinking !== this.#wasThinking) this.fold.open = this.#wasThinking = isThinking;
    const note = isRunning ? progressNote(reply) : endingNote(reply, Boolean(this.original));
    if (note !== this.note.textContent) this.note.textContent = note; // A screen reader repeats it.
    this.note.classList.toggle("problem", ["refused", "failed"].includes(reply.status));
    this.stats.replaceChildren(...(hasOutput(reply) ? figures(reply, this.original, isRunning) : []));
  }
}

function progressNote(reply) {
  if (hasOutput(reply)) return "";
  if (reply.waiting) return `${reply.waiting} This message will be answered when the server is ready.`;
  if (reply.progress !== undefined) return `Processing the prompt: ${Math.floor(100 * reply.progress)}%`;
  return reply.model.id && !reply.model.isLoaded ? "Loading the model…" : "Waiting for the server…";
}

function endingNote(reply, isReplay) {
  const { status, error, timings, model } = reply;
  if (status === "running") return "Interrupted when its page was closed, or still running in another tab.";
  if (status === "stopped" || status === "cancelled") return "Stopped.";
  if (status === "refused") return `${error} Later messages leave this one out.`;
  if (status === "failed") return `${hasOutput(reply) ? "Interrupted. " : ""}${error}`;
  if (status !== "length") return hasOutput(reply) ? "" : "The model ended its turn without a word.";
  if (isReplay) return ""; // It ends where its original did.
  return timings.cache_n + timings.prompt_n + timings.predicted_n >= model.contextSize
    ? "Cut off, because the context is full. Start a new chat, or restart the server with a larger --ctx-size."
    : `Cut off at the length limit of ${timings.predicted_n} tokens. Raise it in the settings, and regenerate.`;
}

function figures(reply, original, isRunning) {
  const { predicted_n: tokens, predicted_per_second: speed, decode_steps: passes } = reply.timings;
  const { draft_n: drafted, draft_n_accepted: accepted } = reply.timings;
  const list = [
    original && ["Without speculation", "The same messages, settings and seed, with no drafts"],
    tokens > 1 && [`${speed.toFixed(1)} tokens/s`, `${tokens} tokens, timed from the first to the last`],
    drafted && [`${(tokens / passes).toFixed(2)} tokens per pass`, "Without speculation, a forward pass gives one"],
    drafted && [`${accepted} of ${drafted} drafted tokens accepted`, "The model keeps only those it would have written"],
    reply.inexactReason && ["not exact", `Not exact, because ${reply.inexactReason}`],
    ...(original && !isRunning && ["stop", "length"].includes(reply.status) ? compare(original, reply) : []),
  ];
  return list.filter(Boolean).map(([text, title]) => element("span", { title }, text));
}

function compare(original, replay) {
  // A reply that was stopped may lack the end of its last token's text.
  const agrees = (name) => replay[name].text.startsWith(original[name].text);
  const isWhole = original.status !== "stop" || replay.answer.text === original.answer.text;
  const ratio = original.timings.predicted_per_second / replay.timings.predicted_per_second;
  return [
    agrees("thinking") && agrees("answer") && isWhole
      ? ["the same text", "On the CPU, speculation never changes the output"]
      : ["a different text", "A GPU or another build can round differently"],
    original.timings.draft_n && ratio < Infinity && [`speculation was ${ratio.toFixed(2)}× as fast`, "In this one run"],
  ];
}
