"""What a seed says about the requests. They pass the real validator, and their images the real reader."""

import random
from dataclasses import replace

import numpy as np
from llguidance import LLMatcher

from banyan.frontend.encoder_validators import validator_for
from banyan.frontend.job import Job, Options, SamplingOptions
from banyan.hub.checkpoint import read_model_config
from banyan.media.families import find_vision
from banyan.media.parts import Media
from banyan.media.reader import MediaReader
from banyan.protocol.messages import Constraint, Logprobs, RequestExtras
from banyan.settings import compatibility
from banyan.text.tokenizer import Tokenizer
from checkpoints import EOS_ID
from combinations.steady import FEW
from vision_checkpoints import IMAGE_ID, data_url, noise, with_media

JOBS, RETURNS = 7, (0, 4)
LETTERS = LLMatcher.grammar_from_regex("([I-L]{2,5}(, and then |;))+")  # it forces text, so requests jump ahead
CONSTRAINTS = [None, None, None, Constraint(LETTERS), Constraint(LETTERS), Constraint(LETTERS, (FEW[0], FEW[1]), 4)]
SAMPLINGS = [
    {},
    {"temperature": 0.0},
    {"temperature": 0.7, "top_k": 3, "top_p": 0.9},
    {"temperature": 0.5, "frequency_penalty": 0.3, "presence_penalty": 0.2, "repetition_penalty": 1.05},
]
IMAGES = [data_url(noise(*size, seed)) for seed, size in enumerate([(30, 17), (30, 17), (14, 28)])]


def crowd(draw, config, capacity):
    """Lists of requests, each the choices of one prompt. Most prompts begin with some of one of three texts.

    The last few ask again what others did, and so find whatever those left in the cache or the host tier.
    """
    rng, traits = random.Random(f"crowd {draw.seed}"), draw.model.traits
    validator = validator_for(capacity)(config.chat, capacity, [EOS_ID], {})
    causal, reader = compatibility.ENCODER_DECODER not in traits, None
    texts = [rng.choices([*FEW * 20, *range(256)], k=72) for _ in range(3)]
    if capacity.has_tower:
        reader = MediaReader(find_vision(read_model_config(config.model)), config, Tokenizer.load(config.model))
        texts[0][rng.randrange(1, 20)] = texts[0][rng.randrange(20, 50)] = texts[1][rng.randrange(1, 9)] = IMAGE_ID
    jobs = []
    for _ in range(JOBS):
        ids = rng.choices(texts, [3, 2, 1])[0][: rng.choice([1, 37, 64, 72, 72, 72])] + rng.choices(
            FEW, k=rng.choice([0, 0, 1, 7])
        )
        extras = {}
        if count := ids.count(IMAGE_ID):
            media = [Media("image", (image,), "image") for image in rng.choices(IMAGES, [4, 1, 1], k=count)]
            ids, extras["items"] = with_media(reader, ids, media)
        elif causal and rng.random() < 0.07:
            extras["embeds"] = np.random.default_rng(len(ids)).standard_normal((len(ids), 64), np.float32).tobytes()
        if causal and not (count and capacity.crosses_to_images) and rng.random() < 0.1:
            extras["hidden_states"] = True
        if (constraint := rng.choice(CONSTRAINTS)) is None and rng.random() < 0.15 and "embeds" not in extras:
            extras |= {"processor": "count_up", "params": '{"step": 3}'}
        scored = rng.randint(1, len(ids)) if causal and "embeds" not in extras and rng.random() < 0.25 else None
        max_tokens, stops = rng.choice([0, 1, 5, 8, 8, 12, 12, 16]), rng.random() < 0.2 and not constraint
        options = Options(
            SamplingOptions(logit_bias={str(token): 9.0 for token in FEW}, **rng.choice(SAMPLINGS)),
            max_tokens=max_tokens,
            min_tokens=max_tokens // 2 * stops,
            stop_token_ids=[FEW[2]] * stops,
            n=rng.choice([1, 1, 1, 2]),
            logprobs=Logprobs(2, (5, 77), scored) if rng.random() < (0.3 if constraint else 0.8) else None,
            priority=rng.choice([0, 0, 0, 1]),
            extras=RequestExtras(**extras) if extras else None,
            adapter=rng.choice(["", "a", "a", "b", "c"]) * draw.adapters,
        )
        jobs.append(Job(ids, options, constraint=constraint))
    for index in RETURNS:
        options = replace(jobs[index].options, max_tokens=2, min_tokens=0, n=1, logprobs=Logprobs(2))
        jobs.append(replace(jobs[index], options=options))
    return [validator.requests(job, job.prompt) for job in jobs]
