#!/usr/bin/env python3
"""Build ./.conda from environment.yml, for `cpu` or `cuda`. Needs only Python and its pip."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PREFIX, BOOTSTRAP = ROOT / ".conda", ROOT / ".micromamba"

INSTALL_MICROMAMBA = """
import asyncio, os, sys
from rattler import VirtualPackage, install, solve

async def main():
    records = await solve(["conda-forge"], ["micromamba"], virtual_packages=VirtualPackage.detect())
    await install(records, sys.argv[1], show_progress=False)

asyncio.run(main())
os._exit(0)  # Its threads can crash the interpreter's shutdown.
"""


def conda_tool() -> str:
    """micromamba, mamba or conda from PATH; otherwise conda-forge's micromamba, by py-rattler."""
    own = BOOTSTRAP / "env" / "bin" / "micromamba"
    for name in ("micromamba", "mamba", "conda", str(own)):
        if found := shutil.which(name):
            return found
    print("No conda tool is on PATH; installing micromamba into .micromamba/", flush=True)
    target = str(BOOTSTRAP / "python")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", target]
    subprocess.run([*pip, "py-rattler"], check=True)
    script = [sys.executable, "-c", INSTALL_MICROMAMBA, str(own.parents[1])]
    subprocess.run(script, check=True, env={**os.environ, "PYTHONPATH": target})
    return str(own)


def main(kind: str) -> None:
    tool = conda_tool()
    # Beside the original, because its pip section names "." relative to the file.
    spec = ROOT / f".environment-{kind}.yml"
    spec.write_text((ROOT / "environment.yml").read_text().replace("=cpu*", f"={kind}*"))
    # An environment works only where it was built, so the old one waits aside, to be put back.
    old = PREFIX.with_name(".conda-old")
    if (PREFIX / "built").exists():
        shutil.rmtree(old, ignore_errors=True)
        PREFIX.rename(old)
    shutil.rmtree(PREFIX, ignore_errors=True)
    print(f"Building the {kind} environment in .conda/ (about 2 GB for cpu)", flush=True)
    create = [tool, "env", "create", "--quiet", "--prefix", str(PREFIX), "--file", str(spec)]
    try:
        yes = {"CONDA_ALWAYS_YES": "true", "MAMBA_ALWAYS_YES": "true"}
        # A login node has no driver, from which the solver would read the version of CUDA.
        blind = kind == "cuda" and not shutil.which("nvidia-smi")
        cuda = {"CONDA_OVERRIDE_CUDA": "12.9"} if blind else {}
        subprocess.run(create, check=True, cwd=ROOT, env={**cuda, **os.environ, **yes})
        (PREFIX / "built").write_text(kind)
    finally:
        spec.unlink()
        if old.exists() and not (PREFIX / "built").exists():
            shutil.rmtree(PREFIX, ignore_errors=True)
            old.rename(PREFIX)
        shutil.rmtree(old, ignore_errors=True)


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except subprocess.CalledProcessError as error:
        sys.exit(f"Building the environment failed in {error.cmd[0]}; its message is above.")
