"""The `banyan` command."""

import argparse
import contextlib
import resource
import signal
import socket
import sys
from collections.abc import Sequence

from banyan.config import Config, HttpConfig, StartupError
from banyan.flags import add_flags, build_config

_BACKLOG = 4096


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="banyan", description="An OpenAI-compatible LLM serving runtime.")
    commands = parser.add_subparsers(dest="command", required=True)
    add_flags(
        commands.add_parser("serve", help="Serve a model over HTTP.", usage="%(prog)s --model-path MODEL [flags]")
    )
    values = vars(parser.parse_args(arguments))
    try:
        sys.exit(serve(build_config(values)))
    except StartupError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def serve(config: Config) -> int:
    """Runs the server until it is told to stop or a child fails, and returns the exit status."""
    from banyan.launch import Processes, enter_role

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # until the event loop takes the signal over
    with contextlib.suppress(ValueError, OSError):  # each stream is an open file, and 1,024 is a common soft limit
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with _listen(config.http) as listener:
        processes = Processes(config)
        try:
            enter_role("http", config)
            from banyan.api.lifecycle import run  # the children load while this process imports its own libraries

            return run(config, processes, listener)
        finally:
            processes.stop()


def _listen(config: HttpConfig) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        return socket.create_server((config.host, config.port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise StartupError(
            f"Cannot listen on {config.host} port {config.port}: {error.strerror}. Choose another --host or --port."
        ) from error
