// Building the page's elements. Text goes in only as text nodes, and is never parsed as HTML.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function button(label, className, onclick) {
  return element("button", { type: "button", className, onclick }, label);
}

export function copyButton(getText) {
  const node = button("Copy", "copy", async () => {
    await copy(getText());
    node.textContent = "Copied";
    setTimeout(() => (node.textContent = "Copy"), 1500);
  });
  return node;
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page that comes over plain HTTP from another machine has only the older interface.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  document.execCommand("copy");
}

/** Keeps `scroller` at its end while `content` grows, unless the user has scrolled up. */
export class ScrollFollower {
  #follows = true;
  #lastTop = 0;

  constructor(scroller, content) {
    this.scroller = scroller;
    const observer = new ResizeObserver(() => {
      this.#noteScrolling();
      if (this.#follows) this.follow();
    });
    observer.observe(scroller);
    observer.observe(content);
    scroller.addEventListener("scroll", () => this.#noteScrolling());
  }

  follow() {
    this.#follows = true;
    this.scroller.scrollTop = this.scroller.scrollHeight;
    this.#lastTop = this.scroller.scrollTop;
  }

  /** Leave the view where it is, as when something opens in the middle of the chat. */
  hold() {
    this.#follows = false;
    this.#lastTop = this.scroller.scrollTop;
  }

  #noteScrolling() {
    const { scrollTop, scrollHeight, clientHeight } = this.scroller;
    if (scrollTop !== this.#lastTop) this.#follows = scrollHeight - scrollTop - clientHeight < 8;
    this.#lastTop = scrollTop;
  }
}
