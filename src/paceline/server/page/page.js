// The chat page: streams a reply, tints its accepted draft tokens, and can replay it without drafts.
// Whatever the model or the user wrote goes into the page as text nodes, never as markup.

const $ = (id) => document.getElementById(id);
let messages = [];
let running = null; // the AbortController of the reply that is streaming

function addElement(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function showError(message) {
  Object.assign($("error"), { textContent: message, hidden: !message });
}

async function fetchApi(path, init = {}) {
  const key = $("key").value;
  const response = await fetch(path, { ...init, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  if (response.ok) return response;
  if (response.status === 401) $("key-label").hidden = false;
  const { error } = await response.json().catch(() => ({ error: { message: response.statusText } }));
  throw Object.assign(new Error(error.message), { status: response.status });
}

async function listModels() {
  const { data } = await (await fetchApi("v1/models")).json();
  const usable = data.filter((model) => model.paceline.task === "generation");
  if (!usable.length) throw new Error("This server has no model to chat with; `paceline pull` gets one.");
  const loaded = usable.find((model) => model.status.value === "loaded");
  const options = usable.map((model) => new Option(model.id, model.id, false, model === loaded));
  $("models").replaceChildren(...options);
  $("models").hidden = false;
}

async function describeModel() {
  try {
    let props = await (await fetchApi("props")).json();
    if (props.role === "router") {
      if ($("models").hidden) await listModels();
      showError("");
      $("model").textContent = "";
      $("legend").replaceChildren();
      // Looking at a model must not load it, and so unload another.
      const query = new URLSearchParams({ model: $("models").value, autoload: false });
      props = await fetchApi(`props?${query}`).then((response) => response.json(), () => null);
      if (!props) return;
    }
    const { exact, inexact_reason, drafters } = props.paceline;
    const name = props.model_alias.split("/").pop();
    $("model").textContent = `${name} · ${exact ? "exact" : `not exact: ${inexact_reason}`}`;
    $("temperature").value ||= props.default_generation_settings.params.temperature;
    $("legend").replaceChildren();
    for (const drafter of drafters) addElement($("legend"), "li", "", drafter).dataset.drafter = drafter;
    showError("");
  } catch (error) {
    showError(error.message);
    if (error.status === 503) setTimeout(describeModel, 1000);
  }
}

async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (buffer + part.value).split("\n");
    buffer = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

class Answer {
  constructor(parent, title) {
    const box = addElement(parent, "section", "answer");
    this.title = title;
    this.thinking = addElement(box, "div", "thinking");
    this.text = addElement(box, "div", "text");
    this.stats = addElement(box, "p", "stats", `${title} · processing the prompt`);
  }

  get message() {
    return { role: "assistant", content: this.text.textContent, reasoning_content: this.thinking.textContent };
  }

  async stream(request, signal) {
    const body = JSON.stringify({ ...request, stream: true, return_drafters: true, timings_per_token: true });
    for await (const event of readEvents(await fetchApi("v1/chat/completions", { method: "POST", body, signal }))) {
      if (event.error) throw new Error(event.error.message);
      const log = $("log");
      const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      this.show(event);
      if (isAtEnd) log.scrollTop = log.scrollHeight;
    }
  }

  show({ choices: [{ delta }], drafters, timings }) {
    const text = delta.content ?? delta.reasoning_content;
    if (text) {
      const token = addElement(delta.content ? this.text : this.thinking, "span", "", text);
      const names = drafters?.[0] ?? [];
      if (names.length) {
        token.title = names.join(", ");
        token.dataset.drafter = names[0];
      }
    }
    if (!timings) return;
    this.timings = timings;
    this.stats.textContent = [
      this.title,
      `${timings.predicted_per_second.toFixed(1)} tokens/s`,
      `${(timings.predicted_n / timings.decode_steps || 0).toFixed(2)} tokens a step`,
    ].join(" · ");
  }

  compareWith(other) {
    const isSame = JSON.stringify(this.message) === JSON.stringify(other.message);
    const ratio = other.timings.predicted_per_second / this.timings.predicted_per_second;
    this.stats.append(isSame ? " · the same text" : " · a different text");
    if (Number.isFinite(ratio)) other.stats.append(` · ${ratio.toFixed(2)}× as fast`);
  }
}

async function ask(content) {
  const history = messages;
  const question = { role: "user", content };
  const request = {
    model: $("models").value,
    messages: [...history, question],
    // The replay needs the same seed. 31 bits avoid 2 ** 32 - 1, which asks for a random one.
    seed: crypto.getRandomValues(new Uint32Array(1))[0] >>> 1,
    temperature: $("temperature").valueAsNumber,
  };
  const turn = addElement($("log"), "article");
  addElement(turn, "p", "question", content);
  const answers = addElement(turn, "div", "answers");
  const answer = new Answer(answers, "With speculation");
  $("log").scrollTop = $("log").scrollHeight;
  try {
    await answer.stream(request, running.signal);
    if (!$("compare").checked) return;
    // The replay runs afterwards: in one batch, both would have the same forward passes and speed.
    const replay = new Answer(answers, "Without");
    await replay.stream({ ...request, "speculative.n_max": 0 }, running.signal);
    replay.compareWith(answer);
  } catch (error) {
    if (error.name !== "AbortError") showError(error.message);
  } finally {
    if (answer.timings) {
      history.push(question, answer.message);
    } else {
      turn.remove();
      $("prompt").value ||= content;
    }
  }
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
}

$("form").addEventListener("submit", async (event) => {
  event.preventDefault();
  const content = $("prompt").value.trim();
  if (running || !content) return;
  $("prompt").value = "";
  $("hint").hidden = true;
  showError("");
  setRunning(new AbortController());
  await ask(content);
  setRunning(null);
  if (!$("model").textContent && $("error").hidden) describeModel();
});
$("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("form").requestSubmit();
});
$("stop").addEventListener("click", () => running?.abort());
$("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  $("log").replaceChildren($("hint"));
  $("hint").hidden = false;
});
$("key").addEventListener("change", describeModel);
$("models").addEventListener("change", describeModel);
describeModel();
