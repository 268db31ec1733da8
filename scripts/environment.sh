# Sourced by the other scripts. `prepare GROUP [PYTHON]` makes .venv hold this checkout and a dependency group of
# pyproject.toml, and puts it on PATH. pip cannot resolve vLLM's dependencies, so it fetches uv if need be.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

prepare() {
  unset PYTHONDONTWRITEBYTECODE  # or every server start compiles all of vLLM again
  export UV_SYSTEM_CERTS=1 UV_HTTP_TIMEOUT="${UV_HTTP_TIMEOUT:-600}"
  if ! uv --version >/dev/null 2>&1; then
    [ -x .uv/bin/uv ] || python3 -m pip install --quiet --target .uv uv
    PATH=$PWD/.uv/bin:$PATH
  fi
  [ -x .venv/bin/python ] || uv venv --quiet --python "${2:->=3.11,<3.13}" .venv
  export VIRTUAL_ENV=$PWD/.venv PATH=$PWD/.venv/bin:$PATH
  echo "Checking .venv (the first time, this downloads vLLM and takes about 9 GB)" >&2
  uv pip install --quiet --editable . --group "$1"
}
