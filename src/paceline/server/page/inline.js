// Renders the inline Markdown of one line.
//
// It departs from CommonMark where that would take characters out of formulas, code and paths, such
// as a*b*c, x**2, __init__, \(x_i\) and C:\*.txt.

import { element } from "./dom.js";

// Each pattern has a group for the text to show. The earliest match wins, and then the first listed.
const PATTERNS = [
  /(?=\\)(?<!\\|\b[A-Za-z]:\S*)\\(?<escaped>[*_`|#~])/u,
  /(?<!`)(?<ticks>`+)(?<code>[^`].*?)(?<!`)\k<ticks>(?!`)/u,
  // An image is a link too, so that nothing is loaded.
  /!?\[(?<label>(?:[^[\]]|\[\w*\])+)\]\((?<target>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]*\))+)(?: "[^"]*")?\)/u,
  /(?<url>https?:\/\/(?:[\w#$%&+,\-./:;=?@~]|\([\w%,-]*\))+(?<![.,:;?]))/u,
  // Emphasis steps over code spans, and single stars step over double ones.
  /(?<![A-Za-z\d)])\*\*(?!\s)(?<strong>(?:`[^`]*`|[^`])+?)(?<!\s)\*\*(?!\*)/u,
  /(?<![A-Za-z\d)*])\*(?![\s*])(?<em>(?:`[^`]*`|\*\*[^*]+\*\*|[^*`])+?)(?<!\s)\*(?!\*)/u,
  /(?<![^\s("'*])__(?!\w+__)(?<strongWords>[^\s_][^_]*)(?<!\s)__(?!\w)/u,
  /(?<![^\s("'*])_(?<emWords>[^\s_][^_]*)(?<!\s)_(?![\p{L}\w])/u,
  /~~(?<struck>[^\s~].*?)(?<!\s)~~/u,
  /(?<br><br ?\/?>)/u,
];
const INLINE = new RegExp(PATTERNS.map((pattern) => pattern.source).join("|"), "gdu");
const EMPHASIS = { strong: "strong", strongWords: "strong", em: "em", emWords: "em", struck: "s" };

/** Append the nodes for `text` to `parent`. `slice(start, end)` gives the nodes for a part of it. */
export function renderInline(parent, text, slice) {
  let at = 0;
  for (const match of text.matchAll(INLINE)) {
    parent.append(...slice(at, match.index));
    at = match.index + match[0].length;

    const { escaped, code, target, url, br } = match.groups;
    const plain = (group) => slice(...match.indices.groups[group]);
    const nested = (node, group) => {
      const [start] = match.indices.groups[group];
      renderInline(node, match.groups[group], (from, to) => slice(start + from, start + to));
      return node;
    };
    const link = (href, ...children) => element("a", { href, title: href, target: "_blank", rel: "noreferrer" }, ...children);
    const emphasis = Object.keys(EMPHASIS).find((group) => match.groups[group]);

    if (escaped) parent.append(...plain("escaped"));
    else if (code) parent.append(element("code", {}, ...plain("code")));
    else if (target) parent.append(nested(link(target), "label"));
    else if (url) parent.append(link(url, ...plain("url")));
    else if (emphasis) parent.append(nested(element(EMPHASIS[emphasis]), emphasis));
    // A table's cell has no other way to break a line.
    else if (br) parent.append(...(parent.closest("td, th") ? [element("br")] : plain("br")));
  }
  parent.append(...slice(at, text.length));
}
