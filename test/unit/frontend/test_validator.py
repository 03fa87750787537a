from banyan.frontend.job import Job, Options, SamplingOptions
from banyan.frontend.validator import Validator
from banyan.protocol.capacity import Capacity
from banyan.settings.config import ChatConfig

CAPACITY = Capacity("cpu", vocab_size=100, context_length=64, page_size=4, num_pages=100, max_running_requests=4)
GENERATION_CONFIG = {"temperature": 0.6, "top_k": 20, "top_p": 7, "repetition_penalty": 1.1}


def samplings(config=None, n=1, **fields):
    validator = Validator(config or ChatConfig(), CAPACITY, (2, 500), GENERATION_CONFIG)
    job = Job([1, 2, 3], Options(SamplingOptions(**fields), n))
    return [request.sampling for request in validator.requests(job, job.prompt)]


def test_unset_fields_come_from_the_generation_config_where_it_is_sound():
    [sampling] = samplings(top_k=5)
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.repetition_penalty) == (0.6, 5, 1.0, 1.1)
    assert (sampling.max_tokens, sampling.stop_token_ids) == (61, (2,))


def test_openai_defaults_ignore_the_generation_config():
    [sampling] = samplings(ChatConfig(sampling_defaults="openai"))
    assert (sampling.temperature, sampling.top_k, sampling.repetition_penalty) == (1.0, 0, 1.0)


def test_extreme_values_become_ones_that_the_device_can_hold():
    assert samplings(temperature=1e-30)[0].temperature == samplings(top_p=0)[0].temperature == 0
    assert samplings(top_k=10**12)[0].top_k == samplings(top_k=-1)[0].top_k == 0


def test_each_choice_of_each_seed_has_a_seed_of_its_own():
    seeds = [sampling.seed for seed in (-(2**63), -1, 0, 1, 2**64 - 1) for sampling in samplings(n=4, seed=seed)]
    assert len(set(seeds)) == 20 and all(0 <= seed < 2**63 for seed in seeds)


def test_server_seed_decides_the_seeds_of_requests_that_bring_none():
    assert samplings(ChatConfig(random_seed=1)) == samplings(ChatConfig(random_seed=1))
    assert samplings() != samplings()
