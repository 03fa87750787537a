"""The two parts of a model that sees. Only such a model imports these modules, since they import transformers."""
