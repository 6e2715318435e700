"""Real agent frameworks, as clients of a running server. `benchmarks.agents` runs this file."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from functools import partial

import agents
import pydantic_ai
from openai import AsyncOpenAI
from openai.types.shared import Reasoning
from pydantic import BaseModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIChatModelSettings
from pydantic_ai.providers.openai import OpenAIProvider

TASK = "What is the temperature in Oslo right now?"
CELSIUS = -17  # which no model would guess
MAX_TOKENS = 1500
QUESTIONS = {
    "Is it raining in Lisbon?": "Lisbon",
    "How warm is it in Nairobi today?": "Nairobi",
    "Do I need a coat in Toronto this evening?": "Toronto",
    "Tell me the current weather in Osaka.": "Osaka",
    "I land in Lima in an hour. What is it like outside?": "Lima",
    "Wie ist das Wetter in Hamburg?": "Hamburg",
    "Quel temps fait-il à Lyon ?": "Lyon",
    "Should I bring an umbrella in Dublin today?": "Dublin",
    "Check whether it is snowing in Helsinki.": "Helsinki",
    "temperature perth now": "Perth",
}
LEAST_CALLS = 9

cities: list[str] = []


class Report(BaseModel):
    city: str
    celsius: int


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    cities.append(city)
    return f"It is {CELSIUS} degrees Celsius in {city}, with light snow."


async def with_pydantic_ai(output_type: object, client: AsyncOpenAI, thinks: bool) -> Report:
    model = OpenAIChatModel("model", provider=OpenAIProvider(openai_client=client))
    settings = OpenAIChatModelSettings(temperature=0, max_tokens=MAX_TOKENS)
    if not thinks:
        settings["openai_reasoning_effort"] = "none"
    agent = pydantic_ai.Agent(model, tools=[get_weather], output_type=output_type)
    result = await agent.run(TASK, model_settings=settings)
    parts = [part for message in result.all_messages() for part in message.parts]
    assert any(part.part_kind == "thinking" for part in parts) == thinks
    return result.output


async def with_agents_sdk(model_type: type, client: AsyncOpenAI, thinks: bool) -> Report:
    reasoning = None if thinks else Reasoning(effort="none")
    agent = agents.Agent(
        name="Weather",
        model=model_type("model", client),
        model_settings=agents.ModelSettings(
            temperature=0, max_tokens=MAX_TOKENS, reasoning=reasoning
        ),
        tools=[agents.function_tool(get_weather)],
        output_type=Report,
    )
    result = await agents.Runner.run(agent, TASK, max_turns=4)
    assert any(item.type == "reasoning_item" for item in result.new_items) == thinks
    return result.final_output


FLOWS: dict[str, Callable[[AsyncOpenAI, bool], Awaitable[Report]]] = {
    "pydantic-ai, output tool": partial(with_pydantic_ai, Report),
    "pydantic-ai, NativeOutput": partial(with_pydantic_ai, pydantic_ai.NativeOutput(Report)),
    "Agents SDK, Responses": partial(with_agents_sdk, agents.OpenAIResponsesModel),
    "Agents SDK, chat": partial(with_agents_sdk, agents.OpenAIChatCompletionsModel),
}


async def finishes(name: str, client: AsyncOpenAI, thinks: bool) -> bool:
    """Whether a flow calls the tool once, and reports its result."""
    cities.clear()
    try:
        outcome: object = await FLOWS[name](client, thinks)
    except Exception as error:
        outcome = error
    is_right = outcome == Report(city="Oslo", celsius=CELSIUS) and cities == ["Oslo"]
    verdict = "passed" if is_right else f"FAILED: {outcome!r} after calls for {cities}"
    print(f"{name}, thinking {'on' if thinks else 'off'}: {verdict}", flush=True)
    return is_right


async def calls_when_needed(client: AsyncOpenAI, thinks: bool) -> bool:
    tool = agents.function_tool(get_weather)
    function = {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.params_json_schema,
    }
    calls = 0
    for question, city in QUESTIONS.items():
        reply = await client.chat.completions.create(
            model="model",
            messages=[{"role": "user", "content": question}],
            tools=[{"type": "function", "function": function}],
            temperature=0,
            max_tokens=MAX_TOKENS,
            reasoning_effort=None if thinks else "none",
        )
        made = reply.choices[0].message.tool_calls or []
        calls += any(city.lower() in call.function.arguments.lower() for call in made)
    print(f"Calls, thinking {'on' if thinks else 'off'}: {calls} of {len(QUESTIONS)}", flush=True)
    return calls >= LEAST_CALLS


async def main(url: str) -> bool:
    agents.set_tracing_disabled(True)
    client = AsyncOpenAI(base_url=f"{url}/v1", api_key="none", timeout=3600, max_retries=0)
    results = []
    for thinks in (False, True):
        results += [await finishes(name, client, thinks) for name in FLOWS]
        results.append(await calls_when_needed(client, thinks))
    return all(results)


if __name__ == "__main__":
    sys.exit(not asyncio.run(main(sys.argv[1])))
