"""A streamed loop of call, result and answer with LangChain.

pip install langchain-openai
python docs/examples/langchain_loop.py [http://127.0.0.1:30000/v1]
"""

import sys

from langchain_core.messages import AIMessageChunk, HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from openai import OpenAI


@tool
def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    print(f"[get_weather({city!r})]")
    return "Sunny, 21 degrees"


url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:30000/v1"
name = OpenAI(base_url=url, api_key="none").models.list().data[0].id
model = ChatOpenAI(base_url=url, api_key="none", model=name, temperature=0).bind_tools([get_weather])
messages = [HumanMessage("What is the weather in Oslo?")]
for _ in range(4):
    reply = AIMessageChunk("")
    for chunk in model.stream(messages):
        print(chunk.text, end="", flush=True)
        reply += chunk
    if not reply.tool_calls:
        break
    messages += [reply, *(get_weather.invoke(call) for call in reply.tool_calls)]
print()
