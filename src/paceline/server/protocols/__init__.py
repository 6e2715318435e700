"""The server's routes, grouped by the API that they implement.

    openai/         /v1/chat/completions and /v1/completions
    responses/      /v1/responses
    anthropic/      /v1/messages
    ollama/         /api/chat, /api/generate, /api/embed, /api/tags and the like
    llama_server/   /completion, /infill, /tokenize, /slots, /props, /health and the like
    embeddings.py   /v1/embeddings, /embedding and /rerank

The other modules here hold what several of these share.

To add a route:

1. Write an `async` function on the `router` of the module with the most similar routes, even if
   the route is Paceline's own; see `llama_server/tokenize.py` for a short example. A new module
   creates a `router = APIRouter(route_class=JsonRoute)`, and is listed in `ROUTERS` in `app.py`.
2. Declare its JSON body as a subclass of `bodies.Body`.
3. Take a `tenant.TenantDep` parameter, which is the state of the caller's API key, and use the
   model through its `run_with_runtime`, which runs on a thread. A route that only reports on the
   model takes a `ServiceDep`.
4. Raise `errors.invalid(field, reason)` for bad input.
5. Return a dict. If it can be large, build a `wire.JsonResponse` on that thread instead, so that
   encoding it does not block the event loop.

A route that generates text declares a `GenerationBody` and returns a `GenerationHandler`. Subclass
`prompts.PromptHandler` for raw prompts, or `messages.ChatHandler` for conversations.

API keys, CORS, the body limits, `--api-prefix` and /openapi.json cover a new route automatically,
and a router with several models forwards it.
"""
