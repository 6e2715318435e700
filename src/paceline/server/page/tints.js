// Text that remembers which drafters proposed each part of it, and the legend of their colours.

import { element } from "./dom.js";

const HEAD = "a small trained head that reads the model's hidden states";
const DESCRIPTIONS = {
  grammar: "writes the text that a schema or a grammar forces",
  lookup: "copies text that came earlier in the chat",
  recycle: "reuses what the model predicted after the same token",
  "draft-simple": "a smaller language model",
};

export function legendItem(drafter) {
  const description = DESCRIPTIONS[drafter] ?? (drafter.startsWith("draft-") ? HEAD : "a drafter of your own");
  return element("li", {}, tinted(drafter, [drafter]), ` ${description}`);
}

export function tinted(text, drafters) {
  const node = element("span", { title: `Drafted by ${drafters.join(" and ")}` }, text);
  node.dataset.drafter = drafters[0];
  return node;
}

/** A passage is plain data, for storing. Each of its runs is [end in the text, drafters]. */
export function emptyPassage() {
  return { text: "", runs: [] };
}

export function extend(passage, text, drafters) {
  passage.text += text;
  const last = passage.runs.at(-1);
  if (last?.[1].join() === drafters.join()) last[0] = passage.text.length;
  else passage.runs.push([passage.text.length, drafters]);
}

/** The nodes for the part of a passage from `start` to `end`. */
export function slice({ text, runs }, start, end) {
  let index = 0;
  for (let high = runs.length; index < high; ) {
    const middle = (index + high) >> 1;
    if (runs[middle][0] <= start) index = middle + 1;
    else high = middle;
  }
  const nodes = [];
  for (let at = start; at < end; at = runs[index++][0]) {
    const [runEnd, drafters] = runs[index];
    const part = text.slice(at, Math.min(runEnd, end));
    nodes.push(drafters.length ? tinted(part, drafters) : part);
  }
  return nodes;
}
