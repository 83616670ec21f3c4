#!/usr/bin/env bash
# Installs Outrider into a new virtual environment, as the images do.
# Usage: install.sh router|cpu|cuda FOLDER [options of prebuild_flashinfer.py]
set -euo pipefail
target=${1:?give router, cpu or cuda} folder=${2:?give a folder}
source=$(cd "$(dirname "$0")/.." && pwd)
torch=torch==2.13.0

python3 -m venv "$folder"
PATH=$(cd "$folder" && pwd)/bin:$PATH
export PIP_NO_CACHE_DIR=1

case $target in
router)
    python - "$source/pyproject.toml" >"$folder/requirements.txt" <<'PYTHON'
import pathlib, sys, tomllib
needs = tomllib.loads(pathlib.Path(sys.argv[1]).read_text())["project"]["dependencies"]
print("\n".join(need for need in needs if not need.startswith("torch")))
PYTHON
    pip install --requirement "$folder/requirements.txt"
    pip install --no-deps "$source"
    ;;
cpu)
    # PyPI's torch brings gigabytes of CUDA. An empty TORCH_INDEX_URL leaves the choice to pip.
    index=${TORCH_INDEX_URL-https://download.pytorch.org/whl/cpu}
    pip install ${index:+--index-url "$index"} "$torch"
    pip install "$source"
    ;;
cuda)
    pip install "$torch" "${source}[cuda]"
    python "$source/deploy/prebuild_flashinfer.py" "${@:3}"
    ;;
*)
    echo "install.sh: $target is not router, cpu or cuda" >&2
    exit 2
    ;;
esac
