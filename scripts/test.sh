#!/usr/bin/env bash
# Sets up .venv if need be, and runs every check. Arguments go to pytest, and --slow adds the long tests.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# Little of what is installed is ever imported, so it is compiled on first use, which saves a minute.
unset PYTHONDONTWRITEBYTECODE
PIP_COMPILE=0 scripts/setup.sh dev
export PATH="$PWD/.venv/bin:$PATH"
ruff check
ruff format --check
lint-imports
mypy & # it uses one core, so the tests start beside it
types=$!
# Two files at a time, on one thread each: the servers that tests start would otherwise fight over the cores.
# By default xdist takes the files with the fewest tests last, and those are among the longest.
status=0
OMP_NUM_THREADS=1 pytest -n 2 --dist loadfile --no-loadscope-reorder "$@" || status=$?
wait "$types"
exit "$status"
