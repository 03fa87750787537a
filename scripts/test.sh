#!/usr/bin/env bash
# Sets up .venv if need be, and runs every check. Arguments go to pytest, and --slow adds the long tests.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh dev
export PATH="$PWD/.venv/bin:$PATH"
ruff check
ruff format --check
mypy
lint-imports
pytest "$@"
