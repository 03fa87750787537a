"""The `banyan` command."""

import argparse
import contextlib
import logging
import os
import resource
import signal
import socket
import ssl
import sys
import time
from collections.abc import Sequence

from banyan import __version__
from banyan.check.options import CheckOptions
from banyan.settings.command_line import Parser
from banyan.settings.config import AccessConfig, Config, HttpConfig, StartupError, user_path
from banyan.settings.flags import build_config, build_section
from banyan.training.options import TrainOptions

logger = logging.getLogger(__name__)

_BACKLOG = 4096


def main(arguments: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(prog="banyan", description="An OpenAI-compatible LLM serving runtime.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True)
    named = {
        "serve": _serve_command,
        "check": _check_command,
        "run-batch": _run_batch_command,
        "train-draft": _train_draft_command,
    }
    for name, command in named.items():
        commands.add_parser(name, help=command.__doc__).set_defaults(command=command)
    try:
        run_command = parser.parse_args(words[:1]).command
        sys.exit(run_command(words[1:]))
    except StartupError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _serve_command(flags: list[str]) -> int:
    """Serve a model over HTTP."""
    parser = Parser(usage="banyan serve --model-path MODEL [flags]")
    return serve(build_config(parser.read(flags)))


def _check_command(flags: list[str]) -> int:
    """Say whether `serve` would start with these flags, and what it would hold, without fetching a weight."""
    parser = Parser(usage="banyan check MODEL [--card-memory GIB] [serve's flags]")
    parser.add_section(CheckOptions)
    values = parser.read(flags)
    config = build_config(values)
    options = build_section(CheckOptions, values)
    _check_certificate(config.access)
    from banyan.check.command import report

    for label, finding in report(config, options):
        print(f"{label + ':':<12}{finding}", flush=True)
    print("This line would start.")
    return 0


def _run_batch_command(flags: list[str]) -> int:
    """Answer a JSONL file of requests, and resume if an earlier run was cut short."""
    parser = Parser(usage="banyan run-batch --model-path MODEL -i FILE -o FILE [flags]")
    parser.add_argument("-i", "--input-file", required=True, metavar="FILE", help="Requests, in OpenAI's batch format.")
    parser.add_argument("-o", "--output-file", required=True, metavar="FILE", help="Answers are appended to it.")
    values = parser.read(flags)
    from banyan.offline.run_batch import run_batch

    run_batch(build_config(values), user_path(values["input_file"]), user_path(values["output_file"]))
    return 0


def _train_draft_command(flags: list[str]) -> int:
    """Train an EAGLE-3 head for a model, and resume if an earlier run was cut short."""
    parser = Parser(usage="banyan train-draft --model-path MODEL -o FOLDER [-i FILE] [flags]")
    parser.add_argument("-i", "--input-file", metavar="FILE", help="JSONL of prompts. Default: the model invents them.")
    parser.add_argument("-o", "--output-dir", required=True, metavar="FOLDER", help="Where the head is written.")
    parser.add_section(TrainOptions)
    values = parser.read(flags)
    from banyan.training.command import train_draft

    prompts = None if values["input_file"] is None else user_path(values["input_file"])
    train_draft(build_config(values), build_section(TrainOptions, values), prompts, user_path(values["output_dir"]))
    return 0


def serve(config: Config) -> int:
    """Runs the server until it is told to stop or a child fails, and returns the exit status."""
    from banyan.process.launch import Processes, enter_role

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # until the event loop takes the signal over
    with contextlib.suppress(ValueError, OSError):  # each stream is an open file, and 1,024 is a common soft limit
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if config.parallel.node_rank > 0:
        return _serve_ranks(config)
    _check_certificate(config.access)
    admits_trainers = config.access.admin_api_key is not None or config.access.open_admin_routes
    if config.parallel.nnodes == 1 and not admits_trainers:
        # NCCL keeps one interface for the life of a process. No trainer can join, so it need reach no other machine.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    with _listen(config.http) as listener:
        processes = Processes(config)
        try:
            enter_role("http", config)
            if os.environ.get("VLLM_API_KEY") and config.access.api_key is None:
                logger.warning("VLLM_API_KEY is not read, so this server has no key. Give --api-key.")
            from banyan.api.lifecycle import run  # the children load while this process imports its own libraries

            return run(config, processes, listener)
        finally:
            processes.stop()


def _serve_ranks(config: Config) -> int:
    """Runs the ranks of a machine other than the first, for as long as all the ranks live."""
    from banyan.process.launch import Processes, enter_role

    processes = Processes(config)
    try:
        enter_role("node", config)
        processes.wait_warm()
        logger.info("Node %d is ready. Node 0 takes the requests.", config.parallel.node_rank)
        while not (fault := processes.find_fault()):
            time.sleep(0.25)
        logger.error("%s", fault)
        return 1
    finally:
        processes.stop()


def _listen(config: HttpConfig) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        listener = socket.create_server((config.host, config.port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise StartupError(
            f"Cannot listen on {config.host} port {config.port}: {error.strerror}. Choose another --host or --port."
        ) from error
    if sys.platform == "linux":  # connections inherit it: a client that takes none of what is sent to it is dropped
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * config.timeout_keep_alive)
    return listener


def _check_certificate(config: AccessConfig) -> None:
    if config.ssl_certfile is None:
        if config.ssl_keyfile is not None:
            raise StartupError("--ssl-keyfile needs --ssl-certfile.")
        return
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(config.ssl_certfile, config.ssl_keyfile, password="")
    except OSError as error:
        raise StartupError(
            f"Cannot load --ssl-certfile and --ssl-keyfile: {error.strerror}. "
            "They must be a PEM certificate and its private key, without a password."
        ) from error
