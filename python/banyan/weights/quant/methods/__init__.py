"""A file for each `quant_method` of config.json, named after it. Each has a `Scheme` called `SCHEME`."""
