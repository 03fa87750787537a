"""The time to a first token behind a new image and behind a repeated one, and the rate of new images.
Also the longest pause in another stream while a new image is read.

python benchmark/serving/images.py HuggingFaceTB/SmolVLM-256M-Instruct --load-format dummy
"""

import argparse
import base64
import io
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

import banyan


def conversation(seed: int, width: int, height: int) -> list[dict]:
    coarse = np.random.default_rng(seed).integers(0, 256, (24, 32, 3), np.uint8)
    Image.fromarray(coarse).resize((width, height)).save(file := io.BytesIO(), "JPEG")
    image = {"type": "image_url", "image_url": {"url": base64.b64encode(file.getvalue()).decode()}}
    return [{"role": "user", "content": [image, {"type": "text", "text": "Describe this picture in detail."}]}]


def longest_pause(engine: banyan.Engine, messages: list[dict]) -> float:
    """In seconds, between two tokens of a stream that runs from before the image comes until it is answered."""
    stream = engine.generate("Once", {"max_new_tokens": 900, "ignore_eos": True}, stream=True)
    next(stream)
    times = [time.perf_counter()]
    with ThreadPoolExecutor(1) as threads:
        answer = threads.submit(engine.chat, messages, max_tokens=1, progress=False)
        for _ in stream:
            times.append(time.perf_counter())
            if answer.done():
                break
        answer.result()
    return max(np.diff(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--load-format", default="auto")
    parser.add_argument("--size", type=int, nargs=2, default=(1024, 768))
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument("--prefill-stall-ms", type=float, default=110.0, help="-1 runs the tower within a step")
    options = parser.parse_args()
    single, together = ([conversation(2 * i + odd, *options.size) for i in range(options.count)] for odd in (0, 1))

    with banyan.Engine(
        options.model, load_format=options.load_format, prefill_stall_ms=options.prefill_stall_ms
    ) as engine:

        def seconds(messages: list) -> float:
            began = time.perf_counter()
            engine.chat(messages, max_tokens=1, progress=False)
            return time.perf_counter() - began

        tokens = engine.request("/tokenize", messages=conversation(2 * options.count, *options.size))["count"]
        pairs = [(seconds(messages), seconds(messages)) for messages in single]
        new, repeated = (statistics.median(times) * 1e3 for times in zip(*pairs))
        print(f"{engine.server_info()['device']}, {tokens:,} tokens in a prompt")
        print(f"First token, median: {new:.1f} ms new, {repeated:.1f} ms repeated")
        print(f"{options.count} new images at once: {options.count / seconds(together):.1f} a second")
        pause = longest_pause(engine, conversation(2 * options.count + 1, *options.size))
        print(f"Longest pause in another stream: {pause * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
