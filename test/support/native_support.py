"""What the tests of the native API share."""

import json
import urllib.error
import urllib.request

import torch

from serving import Server

ADMIN_KEY = "admin-key"
GREEDY = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
ENDLESS = GREEDY | {"max_new_tokens": 30000}


def continuation(reference, token_ids, count=6):
    """What transformers generates greedily."""
    ids = list(token_ids)
    for _ in range(count):
        ids.append(reference(torch.tensor([ids])).logits[0, -1].argmax().item())
    return ids[-count:]


class Native(Server):
    def generate(self, prompt, params=GREEDY, **fields):
        return self.post("/generate", input_ids=prompt, sampling_params=params, **fields)

    def admin(self, path, **body):
        """The status and the text. Without fields, no body is sent."""
        data = json.dumps(body).encode() if body else b""
        request = urllib.request.Request(self.url + path, data, {"Authorization": f"Bearer {ADMIN_KEY}"})
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            return response.status, response.read().decode()

    def load(self):
        """How many requests run, and how many wait."""
        [load] = self.request("/v1/loads")[1]["loads"]
        return load["num_running_reqs"], load["num_waiting_reqs"]
