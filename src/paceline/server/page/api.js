// Requests to the server, and what to tell the user when one fails.

const RETRY_MILLISECONDS = 1000;

/** A failed request. `status` is 0 if the server could not be reached. */
export class ApiError extends Error {
  constructor(status, details = {}) {
    super(advice(status, details));
    this.status = status;
  }
}

function advice(status, { type, message, n_prompt_tokens: tokens, n_ctx: size }) {
  if (!status) return "The server cannot be reached. Check that “paceline serve” is still running.";
  if (status === 401 && apiKey()) return "The server does not accept this API key. Enter another, and try again.";
  if (status === 401) return "This server needs its API key. Enter it, and try again.";
  if (status === 413) return "This chat is larger than the server takes. Start a new chat, or attach fewer pictures.";
  if (message === "Loading model") return "The model is loading. You can type meanwhile.";
  if (type !== "exceed_context_size_error") return message ?? `The server answered with status ${status}.`;
  return (
    `The context is full: this chat has ${tokens} tokens, and the model takes ${size}. ` +
    "Start a new chat, shorten a message, or restart the server with a larger --ctx-size."
  );
}

function apiKey() {
  return document.getElementById("key").value.trim();
}

async function request(path, init = {}) {
  const key = apiKey();
  // fetch throws for a header that is not Latin-1, as it does for a lost server.
  if (/[^ -~]/.test(key)) throw new ApiError(401);
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...init, headers }).catch(connectionLost);
  if (response.ok) return response;
  throw new ApiError(response.status, (await response.json().catch(() => ({}))).error);
}

function connectionLost(error) {
  throw error.name === "AbortError" ? error : new ApiError(0);
}

async function getJson(path) {
  return (await request(path)).json().catch(connectionLost);
}

/** Describe the server's models that can chat, and of those the one named `wanted`, or another. */
export async function describeServer(wanted) {
  const props = await getJson("props");
  if (props.role !== "router") return { models: [], model: describeModel(props) };
  const usable = (await getJson("v1/models")).data.filter((each) => each.paceline.task === "generation");
  if (!usable.length) throw new ApiError(404, { message: "There is no model to chat with; “paceline pull” gets one." });
  const isLoaded = (each) => each.status.value === "loaded";
  const chosen = usable.find((each) => each.id === wanted) ?? usable.find(isLoaded) ?? usable[0];
  const takesImages = chosen.architecture.input_modalities.includes("image");
  // Looking at a model must not load it, and so unload another.
  const query = new URLSearchParams({ model: chosen.id, autoload: false });
  const details = isLoaded(chosen) && (await getJson(`props?${query}`).then(describeModel, () => null));
  const model = { takesImages, ...details, id: chosen.id, name: chosen.id };
  return { models: usable.map((each) => each.id), model };
}

function describeModel({ model_alias, modalities, paceline, default_generation_settings: defaults }) {
  return {
    name: model_alias.split("/").pop(),
    isLoaded: true,
    takesImages: modalities.vision,
    drafters: paceline.drafters,
    inexactReason: paceline.inexact_reason,
    contextSize: defaults.n_ctx,
    temperature: defaults.params.temperature,
    maxTokens: defaults.params.max_tokens,
  };
}

/** Yield a chat completion's events. While the server is not ready, yield `{ waiting: reason }`. */
export async function* streamChat(fields, signal) {
  const extras = { stream: true, return_drafters: true, return_progress: true, timings_per_token: true };
  const init = { method: "POST", body: JSON.stringify({ ...fields, ...extras }), signal };
  let response;
  while (!response) {
    try {
      response = await request("v1/chat/completions", init);
    } catch (error) {
      if (error.status !== 503) throw error;
      yield { waiting: error.message };
      await sleep(RETRY_MILLISECONDS, signal);
    }
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let buffer = "", part; !(part = await reader.read().catch(connectionLost)).done; ) {
    const lines = (buffer + part.value).split("\n");
    buffer = lines.pop();
    for (const line of lines) {
      signal.throwIfAborted();
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: {")) continue;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new ApiError(Number(event.error.code) || 400, event.error);
      yield event;
    }
  }
  throw new ApiError(0);
}

function sleep(milliseconds, signal) {
  return new Promise((resolve) => {
    setTimeout(resolve, milliseconds);
    signal.addEventListener("abort", resolve);
  });
}
