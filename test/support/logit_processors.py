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
