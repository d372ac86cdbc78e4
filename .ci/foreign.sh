# What install-wine and install-arm share. They run as root on x86-64 Debian, with micromamba and Python's venv.

apt_install() {
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$@" >/dev/null
}

# Usage: conda_python PLATFORM
conda_python() {
    micromamba create --quiet --yes --root-prefix "$dir/mamba" --prefix "$dir/env" --platform "$1" -c conda-forge python=3.11
    rm -rf "$dir/mamba"
}

# Usage: pip_install SYS_PLATFORM MACHINE [PIP'S ARGUMENTS]. The project's markers are read for that machine.
pip_install() {
    python3 -m venv "$dir/tools"
    "$dir/tools/bin/python" -m pip install --quiet packaging
    "$dir/tools/bin/python" - "$(dirname "$0")/../pyproject.toml" "$1" "$2" >"$dir/requirements.txt" <<'END'
import sys, tomllib
from packaging.requirements import Requirement

place = {"sys_platform": sys.argv[2], "platform_machine": sys.argv[3], "python_version": "3.11"}
for each in map(Requirement, tomllib.load(open(sys.argv[1], "rb"))["project"]["dependencies"]):
    if not each.marker or each.marker.evaluate(place):
        print(f"{each.name}{each.specifier}")
END
    shift 2
    "$dir/tools/bin/python" -m pip install --quiet --upgrade --only-binary :all: --python-version 3.11 \
        --requirement "$dir/requirements.txt" pytest hypothesis "$@"
}
