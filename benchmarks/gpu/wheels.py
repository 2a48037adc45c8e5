"""Gathers what `make gpu` needs beside torch and transformers, in one small folder: `make wheels`.

The packages and their versions follow from pyproject.toml and from this environment, so they are the tested ones.
Large wheels lose whole files that `make gpu` never opens. No file that stays is altered, but for the list of files.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterable, Sequence
from fnmatch import fnmatch
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZIP_DEFLATED, ZipFile

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.sides import ROOT

MANIFEST = "manifest.json"
MOST_BYTES = 60_000_000
_TOOLS = ("trl", "liger-kernel", "pytest", "hypothesis")
# torch 2.11, transformers 5.17, and what they need in a version that serves us too.
_ON_THE_MACHINE = {"torch", "triton", "transformers", "tokenizers", "safetensors", "numpy", "jinja2", "pyyaml"}
_ON_THE_MACHINE |= {"packaging", "pygments", "tqdm"}
# They need these too, but make do with older ones than we do. Each is used only if the machine's own will not do.
_SPARES = {"filelock", "fsspec", "huggingface-hub", "rich", "typing-extensions"}
# transformers 5.17 refuses the hub client that we test with, and Liger is not installed on every system.
_VERSIONS = {"huggingface-hub": "1.33.0", "liger-kernel": "0.8.7"}
_SOURCE_ONLY = {"antlr4-python3-runtime"}  # plain Python, published without a wheel
_LEFT_OUT = {
    "wandb": "logging to Weights & Biases",
    "openpyxl": "reading workbooks",
    "plotly": "a run's report.html",
}


def project_requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [*project["dependencies"], *project["optional-dependencies"]["memory"]]


def applying(lines: Iterable[str], python: str) -> list[Requirement]:
    """The requirements that hold on Linux with that version of Python, without any extras."""
    machine = {"python_version": python, "python_full_version": f"{python}.0", "extra": ""}
    machine |= {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}
    return [found for found in map(Requirement, lines) if not found.marker or found.marker.evaluate(machine)]


def needed_versions(python: str) -> dict[str, str]:
    """The version of each package to carry."""
    versions: dict[str, str] = {}
    waiting = applying([*project_requirements(), *_TOOLS], python)
    while waiting:
        name = canonicalize_name(waiting.pop().name)
        if name not in {*versions, *_ON_THE_MACHINE, *_LEFT_OUT}:
            versions[name] = _VERSIONS.get(name) or metadata.version(name)
            if name not in {*_SPARES, *_VERSIONS}:
                waiting += applying(metadata.requires(name) or [], python)
    return dict(sorted(versions.items()))


def cuts(cuda: str) -> dict[str, tuple[str, list[str]]]:
    """For each large package, what it loses: in words, and as patterns of files. One that begins with ! keeps files."""
    arrow = [f"pyarrow/*{part}*.so*" for part in ("flight", "s3", "gcs", "azure", "hdfs", "orc", "cpp_tests")]
    arrow += ["pyarrow/include/*", "pyarrow/src/*", "pyarrow/tests/*", "pyarrow/*.pyx", "pyarrow/*.px[di]"]
    arrow += ["pyarrow/libarrow_python*.so", "pyarrow/libarrow_python*.so.*.*"]  # copies under other names
    builds = ["*/libbitsandbytes_*.so", "!*_cpu.so", f"!*_cuda{cuda.replace('.', '')}.so"]
    return {
        "pyarrow": ("Flight, ORC, remote file systems, sources and tests", arrow),
        "pandas": ("its tests", ["pandas/tests/*"]),
        "bitsandbytes": (f"its builds for all but a CPU and CUDA {cuda}", builds),
        "hypothesis": ("its support for other libraries", ["hypothesis/extra/*"]),
    }


def trim(wheel: Path, patterns: Sequence[str]) -> None:
    """Take the matching files out of a wheel, and out of its RECORD."""

    def stays(name: str) -> bool:
        matching = [pattern for pattern in patterns if fnmatch(name, pattern.removeprefix("!"))]
        return not matching or matching[-1].startswith("!")

    with ZipFile(wheel) as whole, ZipFile(trimmed := wheel.with_suffix(".part"), "w") as part:
        names = whole.namelist()
        if unused := [one for one in patterns if not any(fnmatch(name, one.removeprefix("!")) for name in names)]:
            sys.exit(f"{wheel.name} has no file like {unused[0]}. Try the next lower GPU_CUDA, or mend `cuts`.")
        for entry in whole.infolist():
            if stays(entry.filename):
                content = whole.read(entry)
                if entry.filename.endswith(".dist-info/RECORD"):
                    lines = content.decode().splitlines(keepends=True)
                    content = "".join(line for line in lines if stays(line.rsplit(",", 2)[0])).encode()
                part.writestr(entry, content, ZIP_DEFLATED)
    trimmed.replace(wheel)


def package_of(wheel: Path) -> str:
    return canonicalize_name(wheel.name.partition("-")[0])


def download(versions: dict[str, str], python: str, folder: Path) -> None:
    platforms = ["manylinux2014_x86_64", *(f"manylinux_2_{glibc}_x86_64" for glibc in range(17, 29))]
    # pip would take 3.11 for 3.11.0, and refuse a package that needs a later patch.
    target = ["--only-binary=:all:", f"--python-version={python}.99", *(f"--platform={name}" for name in platforms)]
    for action, source_only in ((["download", f"--dest={folder}", *target], False), (["wheel", f"-w{folder}"], True)):
        pins = [f"{name}=={version}" for name, version in versions.items() if (name in _SOURCE_ONLY) == source_only]
        if subprocess.run([sys.executable, "-m", "pip", *action, "--quiet", "--no-deps", *pins]).returncode:
            sys.exit(f"pip could not fetch the wheels for Python {python}. Check the network and GPU_PYTHON.")


def prepare(folder: Path, python: str, cuda: str) -> int:
    """Fill the folder, in place of any wheels that an earlier call left there. Returns their bytes."""
    if folder.exists() and any(folder.iterdir()) and not (folder / MANIFEST).exists():
        sys.exit(f"{folder} holds files that `make wheels` did not write. Set WHEELS to another folder.")
    with TemporaryDirectory() as scratch:
        download(needed_versions(python), python, Path(scratch))
        wheels = {package_of(wheel): wheel for wheel in Path(scratch).glob("*.whl")}
        trimmed = {name: cut for name, cut in cuts(cuda).items() if name in wheels}
        for name, (_, patterns) in trimmed.items():
            trim(wheels[name], patterns)
        if (size := sum(wheel.stat().st_size for wheel in wheels.values())) >= MOST_BYTES:
            sys.exit(f"The wheels take {size / 1e6:.1f} MB, over {MOST_BYTES / 1e6:.0f}. Add to `cuts` in {__file__}.")
        folder.mkdir(parents=True, exist_ok=True)
        for earlier in folder.glob("*.whl"):
            earlier.unlink()
        manifest = {"python": python, "cuda": cuda, "spares": sorted(_SPARES), "left_out": _LEFT_OUT}
        manifest |= {"wheels": sorted(wheel.name for wheel in wheels.values())}
        manifest |= {"trimmed": {name: words for name, (words, _) in trimmed.items()}}
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=2))
        for wheel in wheels.values():
            shutil.move(wheel, folder)
    return size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", required=True, help="the GPU machine's version, such as 3.12")
    parser.add_argument("--cuda", required=True, help="its torch.version.cuda, such as 13.0")
    args = parser.parse_args()
    size = prepare(args.folder, args.python, args.cuda)
    print(f"{args.folder} holds {size / 1e6:.1f} MB of wheels for Python {args.python} and CUDA {args.cuda} on Linux.")


if __name__ == "__main__":
    main()
