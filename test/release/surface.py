"""What docs/status.md promises, as names and their members. Run as a script, it adds them to the snapshot."""

import inspect
import json
import sys
from pathlib import Path
from unittest import mock

import banyan
from banyan import cli
from banyan.api.app import App
from banyan.api.native.generate import SamplingParams
from banyan.api.native.sessions import SessionParams
from banyan.distributed.weight_group import WeightGroup
from banyan.ray_data import generate
from banyan.settings.command_line import Parser, config_from_settings
from banyan.settings.flags import peer_flags

SNAPSHOT = Path(__file__).with_name("surface.json")


def parser_of(command):
    with mock.patch.object(Parser, "read", autospec=True, side_effect=SystemExit) as read:
        try:
            cli.main([command])
        except SystemExit:
            return read.call_args.args[0]


def flags():
    """Each spelling with its choices. A command's own flags are those that `serve` lacks."""
    refused = {name for names, flag in peer_flags() if flag.outcome == "refused" for name in names}
    shared = parser_of("serve").actions
    for command in "serve", "check", "run-batch", "train-draft":
        for name, action in parser_of(command).actions.items():
            if name not in refused and (command == "serve" or name not in shared):
                choices = action.metavar.split("|") if "|" in (action.metavar or "") else []
                yield f"banyan {command} {name}", ["switch"] if action.nargs == 0 else choices


def routes():
    """Each route with its parameters and the fields of its body, nested ones too."""
    document = App(config_from_settings({"model_path": "model"})).openapi()

    def fields(schema, prefix="", within=()):
        if (name := schema.get("$ref", "").rpartition("/")[2]) and name not in within:
            yield from fields(document["components"]["schemas"][name], prefix, (*within, name))
        for inner in *schema.get("anyOf", ()), *schema.get("oneOf", ()), schema.get("items"):
            if inner:
                yield from fields(inner, prefix, within)
        for name, inner in schema.get("properties", {}).items():
            yield prefix + name
            yield from fields(inner, f"{prefix}{name}.", within)

    for path, methods in document["paths"].items():
        for method, route in methods.items():
            bodies = route.get("requestBody", {}).get("content", {}).values()
            names = {name for body in bodies for name in fields(body["schema"])}
            yield f"{method.upper()} {path}", [*names, *(entry["name"] for entry in route.get("parameters", ()))]
    for name, body in ("sampling_params", SamplingParams), ("session_params", SessionParams):  # open in the schema
        yield f"POST /generate {name}", body.model_fields


def parameters(function):
    """The required ones are a single member, so that a new one counts as a break and not as an addition."""
    required = []
    for place, entry in enumerate(inspect.signature(function).parameters.values()):
        if entry.kind in (entry.VAR_POSITIONAL, entry.VAR_KEYWORD):
            yield entry.kind.description
            continue
        name = {entry.KEYWORD_ONLY: entry.name, entry.POSITIONAL_ONLY: f"{place}"}.get(
            entry.kind, f"{place}:{entry.name}"
        )
        if entry.default is entry.empty:
            required.append(name)
        else:
            yield f"{name}={entry.default!r}"
    yield f"{'async ' if inspect.iscoroutinefunction(function) else ''}({', '.join(required)})"


def signatures():
    special = "__init__", "__enter__", "__exit__"
    for name, method in inspect.getmembers(banyan.Engine, inspect.isfunction):
        if name in special or not name.startswith("_"):
            yield f"banyan.Engine.{name}", parameters(method)
    for name in "__init__", "broadcast", "close":
        yield f"banyan.distributed.weight_group.WeightGroup.{name}", parameters(getattr(WeightGroup, name))
    yield "banyan.ray_data.generate", parameters(generate)
    yield "banyan.RequestError", {"message", "param", "status"} & vars(banyan.RequestError("")).keys()
    yield (
        "banyan",
        [name for name in ("Engine", "RequestError", "StartupError", "__version__") if hasattr(banyan, name)],
    )


def surface():
    return {name: sorted(members) for name, members in (*flags(), *routes(), *signatures())}


def missing(wanted, found):
    """The names and members that are in `wanted` and not in `found`."""
    lacks = [name for name in wanted if name not in found]
    return lacks + [
        f"{name}: {one}" for name in wanted if name in found for one in wanted[name] if one not in found[name]
    ]


if __name__ == "__main__":
    current = surface()
    if broken := missing(json.loads(SNAPSHOT.read_text()), current):
        sys.exit("Only additions are allowed, and these are gone or changed:\n" + "\n".join(broken))
    lines = [f"{json.dumps(name)}: {json.dumps(current[name])}" for name in sorted(current)]
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n")
