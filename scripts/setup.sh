#!/usr/bin/env bash
# Installs Banyan into .venv in editable form, with the extras that the argument names: scripts/setup.sh dev,flashinfer
# It returns at once if nothing has changed since the last time. PYTHON names the interpreter for a new .venv.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
extras=${1:-}

# pip prefers a +cpu build wherever its sources offer one. Without one it takes the CUDA build, which runs on a CPU too.
torch_version=2.13.0
torch="torch==$torch_version"
if nvidia-smi --list-gpus >/dev/null 2>&1; then
  torch+=",!=$torch_version+cpu"
fi

stamp=".venv/installed${extras:+-$extras}"
wanted="$torch $(cat pyproject.toml scripts/setup.sh | cksum) $(pwd -P)"
if [[ -f $stamp && $(<"$stamp") == "$wanted" ]]; then
  exit 0
fi

if ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
  python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "Banyan needs Python 3.11 or newer, and $python is not that. Set PYTHON to one that is." >&2
    exit 1
  fi
  "$python" -m venv .venv
fi

echo "Installing Banyan and $torch into $PWD/.venv" >&2
.venv/bin/python -m pip install "$torch" --editable ".${extras:+[$extras]}" >&2
echo "$wanted" >"$stamp"
