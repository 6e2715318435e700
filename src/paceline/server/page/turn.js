// Shows one turn: the user's message, the reply with any replay beside it, and their buttons.

import { hasOutput, versionsOf } from "./chat.js";
import { button, copyButton, element } from "./dom.js";
import { ReplyView } from "./reply.js";

export function picture(src) {
  return element("img", { src, alt: "An attached picture" });
}

export function isSendKey(event) {
  return event.key === "Enter" && !event.shiftKey && !event.isComposing;
}

/** `actions` has what the buttons do, and `isRunning(reply)`. */
export class TurnView {
  node = element("article");

  constructor(chat, turn, actions) {
    Object.assign(this, { chat, turn, actions });
    this.render();
  }

  render() {
    const { turn } = this;
    this.replies = [new ReplyView(turn.reply), ...(turn.replay ? [new ReplyView(turn.replay, turn.reply)] : [])];
    this.buttons = element("div", { className: "buttons" });
    this.question = turn.edit === null ? this.#message() : this.#editor();
    const answers = element("div", { className: "answers" }, ...this.replies.map((view) => view.node));
    this.node.replaceChildren(this.question, answers, this.buttons);
    this.node.classList.toggle("compared", Boolean(turn.replay));
    this.update();
  }

  update() {
    for (const view of this.replies) view.update(this.actions.isRunning(view.reply));
    if (!this.actions.isRunning(this.turn.reply) && !this.buttons.firstChild) this.#addButtons();
  }

  #message() {
    return element("div", { className: "question" }, ...this.turn.pictures.map(picture), this.turn.text);
  }

  #editor() {
    const { turn, actions } = this;
    const box = element("textarea", { value: turn.edit, ariaLabel: "Edited message" });
    box.oninput = () => actions.setEdit(turn, box.value);
    box.onkeydown = (event) => {
      if (!isSendKey(event)) return;
      event.preventDefault();
      actions.sendEdit(turn);
    };
    const cancel = button("Cancel", "cancel", () => this.#setEditing(null));
    const send = button("Send", "primary starts-reply", () => actions.sendEdit(turn));
    return element("div", { className: "editor" }, box, element("div", { className: "buttons" }, cancel, send));
  }

  #setEditing(text) {
    this.actions.setEdit(this.turn, text);
    this.question.replaceWith((this.question = text === null ? this.#message() : this.#editor()));
    (this.question.querySelector("textarea") ?? document.getElementById("prompt")).focus();
  }

  #addButtons() {
    const { turn, actions } = this;
    const { reply } = turn;
    const canReplay = hasOutput(reply) && (reply.model.drafters?.length || reply.timings.draft_n);
    const buttons = [
      ...this.#versionButtons(),
      reply.answer.text && copyButton(() => reply.answer.text),
      button("Edit", "edit", () => this.#setEditing(turn.edit ?? turn.text)),
      button(hasOutput(reply) ? "Regenerate" : "Try again", "again starts-reply", () => actions.regenerate(turn)),
      canReplay && button("Replay without speculation", "replay starts-reply", () => actions.replay(turn)),
    ];
    this.buttons.append(...buttons.filter(Boolean));
  }

  #versionButtons() {
    const versions = versionsOf(this.chat, this.turn);
    if (versions.length < 2) return [];
    const index = versions.indexOf(this.turn);
    const step = (symbol, name, version) => {
      const node = button(symbol, name, () => this.actions.showVersion(version));
      return Object.assign(node, { ariaLabel: `The ${name} version`, disabled: !version });
    };
    const position = element("span", { className: "version" }, `${index + 1} of ${versions.length}`);
    return [step("‹", "previous", versions[index - 1]), position, step("›", "next", versions[index + 1])];
  }
}
