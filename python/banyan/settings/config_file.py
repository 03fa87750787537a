"""--config: a YAML file of flags."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from banyan.settings.config import AccessConfig, StartupError, user_path

# Without one of these the server is open, so a line that names one must give it a value.
_GUARDS = {field.name for field in fields(AccessConfig) if field.type is not bool} - {"allowed_origins"}


def read_config_file(path: Path) -> dict[str, Any]:
    """The file's settings by name. No error repeats a value, which could be a key."""
    entries = _read_entries(path)
    for key, value in entries:
        name = _field_name(key)
        if name == "config":
            raise StartupError(f"{path} names another config file. Put all the flags in one.")
        if name in _GUARDS and not isinstance(value, str):
            raise StartupError(
                f"{path} gives `{key}` no text. Put its value in quotes, since YAML has its own meaning for `#`, `no` "
                "and the like, or remove the line."
            )
        inner_keys = value if isinstance(value, dict) else ()
        nested = _GUARDS.intersection(_field_name(str(inner)) for inner in inner_keys)
        if nested:
            raise StartupError(f"{path} has `{min(nested).replace('_', '-')}` under `{key}`. Remove its indentation.")
    return dict(entries)


def _field_name(key: str) -> str:
    return key.lstrip("-").replace("-", "_")


def _read_entries(path: Path) -> list[tuple[str, Any]]:
    """Scalars stay as they were written, so that the revision 0123456 or the name 1.10 is not read as a number."""
    import yaml  # imported late, so that --help starts quickly

    try:
        loader = yaml.SafeLoader(user_path(path).read_bytes())
        root = loader.get_single_node()
        if root is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise StartupError(f"{path} must hold lines such as `context-length: 4096`.")
        loader.flatten_mapping(root)
        entries = []
        for key, node in root.value:
            as_written = isinstance(node, yaml.ScalarNode) and not node.tag.endswith((":bool", ":null"))
            value = node.value if as_written else loader.construct_object(node, deep=True)
            entries.append((str(key.value), value))
        json.dumps(entries, default=str)  # nested values reach the parser as JSON, so they have to fit it
    except OSError as error:
        raise StartupError(f"Cannot read --config {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:  # its own message would quote the line, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise StartupError(f"{path} is not valid YAML at line {line}: {error.problem}.") from None
    except yaml.YAMLError:
        raise StartupError(f"{path} is not text. Save it as UTF-8.") from None
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):  # PyYAML's constructors check nothing
        raise StartupError(f"{path} has a value that JSON cannot hold, such as a bad date. Put it in quotes.") from None
    return entries
