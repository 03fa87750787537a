#!/usr/bin/env bash
# Sets up .venv if need be, and serves a small chat model. Arguments go to the server, and --model-path picks another.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/scripts/setup.sh"
exec "$root/.venv/bin/python" -m server --model-path HuggingFaceTB/SmolLM2-360M-Instruct "$@"
