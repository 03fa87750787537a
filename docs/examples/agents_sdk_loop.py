"""A streamed loop of call, result and answer with the OpenAI Agents SDK.

pip install openai-agents
python docs/examples/agents_sdk_loop.py [http://127.0.0.1:30000/v1]
"""

import asyncio
import sys

from agents import Agent, ModelSettings, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI


@function_tool
def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    print(f"[get_weather({city!r})]")
    return "Sunny, 21 degrees"


async def main(url: str) -> None:
    set_tracing_disabled(True)
    client = AsyncOpenAI(base_url=url, api_key="none")
    model = OpenAIChatCompletionsModel((await client.models.list()).data[0].id, client)
    agent = Agent("Assistant", model=model, tools=[get_weather], model_settings=ModelSettings(temperature=0))
    async for event in Runner.run_streamed(agent, "What is the weather in Oslo?", max_turns=4).stream_events():
        if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
            print(event.data.delta, end="", flush=True)
    print()


asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:30000/v1"))
