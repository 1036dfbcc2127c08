# Sourced by the other scripts. `use_environment FOLDER [EXTRAS]` makes a virtual environment on first
# use, installs the checkout into it, and puts it on the PATH.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

use_environment() {
  local folder=$1 requirement=".${2:+[$2]}"
  if ! cmp -s pyproject.toml "$folder/installed-from.toml"; then
    echo "Installing tracediff into $folder ..." >&2
    "${PYTHON:-python3}" -m venv "$folder"
    "$folder/bin/python" -m pip install --quiet --editable "$requirement"
    cp pyproject.toml "$folder/installed-from.toml"
  fi
  export PATH="$PWD/$folder/bin:$PATH"
}
