"""Custom logit processors, as an operator would write them."""


def count_up(logits, prompt_ids, output_ids, params):
    """Forces the last token plus `step`, so one stale or missing token of history shows in the output."""
    logits[((prompt_ids + output_ids)[-1] + params["step"]) % 300] += 1000


def upside_down(logits, prompt_ids, output_ids, params):
    return -logits


def faulty(logits, prompt_ids, output_ids, params):
    if len(output_ids) < params.get("after", 0):
        return None
    logits.fill_(float("nan"))
    if params["fault"] == "shape":
        return logits[:3]
    if params["fault"] == "nan":
        return logits
    raise {"value": ValueError, "crash": ZeroDivisionError, "exit": SystemExit}[params["fault"]]("on purpose")


def recite(logits, prompt_ids, output_ids, params):
    """Says `reply`, after `thought` if either end of the prompt has the token `cue`."""
    thinks = params["cue"] in [*prompt_ids[:8], *prompt_ids[-2:]]
    script = params["thought"] + params["reply"] if thinks else params["reply"]
    if list(output_ids) != script[: len(output_ids)]:
        raise ValueError(f"The script was overruled at token {len(output_ids)}.")
    logits[script[min(len(output_ids), len(script) - 1)]] += 1000
