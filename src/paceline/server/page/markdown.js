// Renders Markdown while it streams, one line at a time.
//
// Markdown libraries parse a whole text again for each token, and do not say which part of the
// source an inline node came from, which the tints need. Here a finished line is never touched
// again. So emphasis cannot span lines, and a table's rows must begin with "|".

import { copyButton, element } from "./dom.js";
import { renderInline } from "./inline.js";

// These bound the browser's work for one token. The values are judgement.
const MAX_LINE = 2000; // characters, after which a line is broken at a space
const MAX_ROWS = 100; // after which a table goes on in another
const GROUP_SIZE = 32; // Further children go into groups, which the browser skips while off screen.
const MAX_DEPTH = 16; // of quotes and lists

const QUOTE = /^ {0,3}> ?/;
const ITEM = /^[ \t]*(?:[-*+]|(\d{1,9})[.)])[ \t]+/;
const FENCE = /^([ \t]*)(`{3,}(?!.*`)|~{3,})(.*)$/;
const HEADING = /^ {0,3}(#{1,6}) +/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const ROW = /^ *\|( |.*\| *$)/; // but not |x| = 5
const CELL = /\|((?:\\.|[^|])*)/g;
const ALIGNMENT = /^ *(:?)-+(:?) *$/;

/** Renders a growing text into `root`. `slice(start, end)` gives the nodes for a part of it. */
export class MarkdownView {
  #text = "";
  #done = 0; // the length of the text that is rendered for good
  #isLineBroken = false;
  #open = { containers: [], leaf: null }; // the quotes and list items, and the block in them
  #added = []; // the nodes of the unfinished line

  constructor(root, slice) {
    this.root = root;
    this.slice = slice;
  }

  update(text) {
    if (text.length === this.#text.length) return;
    this.#text = text;
    for (const node of this.#added) node.remove();
    for (let end; (end = this.#findLineEnd()); this.#done = end) {
      this.#open = this.#addLine(this.#done, end);
      this.#isLineBroken = text[end - 1] !== "\n";
    }
    this.#added = [];
    if (this.#done < text.length) this.#addLine(this.#done, text.length);
  }

  #findLineEnd() {
    const ahead = this.#text.slice(this.#done, this.#done + MAX_LINE);
    if (ahead.includes("\n")) return this.#done + ahead.indexOf("\n") + 1;
    if (ahead.length < MAX_LINE) return 0;
    return this.#done + (ahead.lastIndexOf(" ") + 1 || ahead.replace(/[\ud800-\udbff]$/, "").length);
  }

  #add(parent, tag, properties) {
    const append = (outer, node) => {
      this.#added.push(node);
      return outer.appendChild(node);
    };
    if (parent.childElementCount >= GROUP_SIZE && tag !== "tr") {
      const last = parent.lastElementChild;
      const hasRoom = last.className === "group" && last.childElementCount < GROUP_SIZE;
      parent = hasRoom ? last : append(parent, element("span", { className: "group" }));
    }
    return append(parent, element(tag, properties));
  }

  /** Render one line, and return the blocks that are open after it. */
  #addLine(start, end) {
    let { containers, leaf } = this.#open;
    let at = start;
    const textEnd = start + this.#text.slice(start, end).replace(/\r?\n$/, "").length;
    const rest = () => this.#text.slice(at, textEnd);
    if (leaf?.fence) {
      const open = this.#continueCode(this.#open, rest(), start, end);
      if (open) return open;
      leaf = null;
    }
    if (this.#isLineBroken && leaf?.node.tagName === "P") return this.#addText(containers, leaf, at, end);

    let depth = 0;
    for (; depth < containers.length; depth++) {
      const width = prefixWidth(containers[depth], rest());
      if (width === null) break;
      at += width;
    }
    if (depth < containers.length) [containers, leaf] = [containers.slice(0, depth), null];

    const parent = () => containers.at(-1)?.node ?? this.root;
    for (let marker; containers.length < MAX_DEPTH && !RULE.test(rest()); at += marker[0].length) {
      if (!(marker = QUOTE.exec(rest()) ?? ITEM.exec(rest()))) break;
      [containers, leaf] = [[...containers, this.#addContainer(parent(), marker)], null];
    }

    let match;
    if ((match = FENCE.exec(rest()))) {
      const margin = this.#text.slice(start, at).replace(/[^>\s]/g, " ") + match[1];
      return { containers, leaf: { node: this.#addCodeBlock(parent(), match[3]), fence: match[2], margin } };
    }
    if (ROW.test(rest())) return { containers, leaf: this.#addRow(parent(), leaf, at, rest().trimEnd()) };
    if (RULE.test(rest())) {
      this.#add(parent(), "hr");
    } else if ((match = HEADING.exec(rest()))) {
      this.#addInline(this.#add(parent(), `h${match[1].length}`), at + match[0].length, textEnd);
    } else if (rest().trim()) {
      if (leaf?.node.tagName !== "P") leaf = { node: this.#add(parent(), "p") };
      return this.#addText(containers, leaf, at, end);
    }
    return { containers, leaf: null };
  }

  #addContainer(parent, [marker, number]) {
    if (marker.includes(">")) return { node: this.#add(parent, "blockquote") };
    const tag = number ? "OL" : "UL";
    let last = parent.lastElementChild;
    if (last?.className === "group") last = last.lastElementChild;
    const list = last?.tagName === tag ? last : this.#add(parent, tag);
    const node = this.#add(list, "li", number && { value: Number(number) });
    return { node, markerColumn: indentOf(marker), width: marker.length };
  }

  // Each line is a block, so that the browser need not lay out the earlier ones again.
  #addText(containers, leaf, start, end) {
    this.#addInline(this.#add(leaf.node, "span", { className: "line" }), start, end);
    return { containers, leaf };
  }

  /** Render a line of a code block, and return the open blocks, or null if its quote has ended. */
  #continueCode({ containers, leaf }, line, start, end) {
    if (!this.#isLineBroken) {
      if (!line.startsWith(leaf.margin) && line.trimEnd() !== leaf.margin.trimEnd()) {
        if (leaf.margin.includes(">")) return null;
        leaf = { ...leaf, margin: "" }; // Models often indent only the fences.
      }
      const [, , fence, info] = FENCE.exec(line.slice(leaf.margin.length)) ?? [];
      if (fence?.startsWith(leaf.fence) && !info.trim()) return { containers, leaf: null };
      start += Math.min(leaf.margin.length, line.length);
    }
    this.#add(leaf.node, "span", { className: "line" }).append(...this.slice(start, end));
    return { containers, leaf };
  }

  #addCodeBlock(parent, language) {
    const node = element("code");
    const copy = copyButton(() => node.textContent.replace(/\n$/, ""));
    const caption = element("figcaption", {}, language.trim(), copy);
    this.#add(parent, "figure").append(caption, element("pre", {}, node));
    return node;
  }

  #addRow(parent, table, start, line) {
    const cells = [...line.replace(/(?<!\\)\|$/, "").matchAll(CELL)];
    const isHeader = table?.node.tagName !== "TABLE";
    if (isHeader) table = { node: this.#add(parent, "table") };
    if (table.node.childElementCount >= MAX_ROWS) table = { ...table, node: this.#add(parent, "table") };
    const alignments = cells.map((cell) => ALIGNMENT.exec(cell[1]));
    if (!isHeader && !table.sides && alignments.every(Boolean)) {
      return { ...table, sides: alignments.map(([, left, right]) => right && (left ? "center" : "right")) };
    }
    const row = this.#add(table.node, "tr");
    for (const [column, cell] of cells.entries()) {
      const node = row.appendChild(element(isHeader ? "th" : "td"));
      node.style.textAlign = table.sides?.[column] ?? "";
      this.#addInline(node, start + cell.index + 1, start + cell.index + cell[0].length);
    }
    return table;
  }

  #addInline(parent, start, end) {
    renderInline(parent, this.#text.slice(start, end), (from, to) => this.slice(start + from, start + to));
  }
}

/** The column at which a line's text begins. */
function indentOf(line) {
  return /^[ \t]*/.exec(line)[0].replaceAll("\t", "    ").length;
}

/** How many characters of `line` continue a quote or a list item, or null if the line ends it. */
function prefixWidth({ node, markerColumn, width }, line) {
  if (node.tagName === "BLOCKQUOTE") return QUOTE.exec(line)?.[0].length ?? null;
  // Models indent the contents of any item by two spaces or more.
  if (line.trim() && indentOf(line) < markerColumn + 2) return null;
  return Math.min(width, /^ *\t?/.exec(line)[0].length);
}
