"""From the facts to the problems, each with the command that fixes it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pipeline import backends
from pipeline.config import legacy
from pipeline.doctor.facts import Library, MachineFacts
from pipeline.runtime import trt

ERROR, WARNING, NOTE = "error", "warning", "note"
_PIP = "python -m pip"
_LEAST_DRIVER = {12: 525, 13: 580}
_MISSING_FILE = re.compile(r"\b(lib[\w+-]+\.so[.\d]*|[\w-]+\.dll)\b", re.IGNORECASE)
_FLAVOURED = re.compile(r"(?P<base>.+?)-(?:cu|cuda)(?P<major>1\d)x?(?P<rest>-.+)?")


@dataclass(frozen=True)
class Problem:
    severity: str
    what: str
    fix: str


def find(facts: MachineFacts, files: Iterable[Path]) -> list[Problem]:
    found = [
        problem for rule in (_driver, _gpu, _cuda_flavours, _libraries, _python, _pycuda) for problem in rule(facts)
    ]
    return found + [
        Problem(WARNING, f"{file} cannot be read.", fix) for file in files if (fix := legacy.migration(file))
    ]


def cuda_majors(facts: MachineFacts) -> dict[str, int]:
    """Return the CUDA that each TensorRT, the bindings and the GPU array libraries were built for."""
    found = {}
    for name, version in facts.packages.items():
        flavoured = _FLAVOURED.fullmatch(name)
        if flavoured and flavoured["base"].startswith(("tensorrt", "cupy")):
            found[name] = int(flavoured["major"])
        elif name == "cuda-bindings":
            found[name] = trt.release(version)[0]
    return found | {lib.package: trt.release(lib.cuda)[0] for lib in facts.libraries.values() if lib.cuda}


def _major(facts: MachineFacts) -> int:
    """The CUDA to install for: PyTorch's, or the newest that the driver runs."""
    most = min(trt.release(facts.driver.get("cuda", "13"))[0], 13)
    return max(min(cuda_majors(facts).get("torch", most), most), 12)


def _install_for(name: str, major: int) -> str:
    if flavoured := _FLAVOURED.fullmatch(name):
        base = flavoured["base"]
        return f"cupy-cuda{major}x" if base == "cupy" else f"{base}-cu{major}"
    return f'"cuda-bindings=={major}.*"'


def _swap(names: Iterable[str], major: int, facts: MachineFacts) -> str:
    """Return the commands that move packages to another CUDA."""
    names = [name for name in names if name != "torch"]
    metas = sorted({m["base"] for name in names if (m := _FLAVOURED.fullmatch(name))} & facts.packages.keys())
    wanted = dict.fromkeys(_install_for(name, major) for name in names)
    return f"{_PIP} uninstall --yes {' '.join([*metas, *names])} && {_PIP} install --force-reinstall {' '.join(wanted)}"


def _new_driver(facts: MachineFacts, least: int) -> str:
    if facts.jetson:
        return "sudo apt update && sudo apt install nvidia-jetpack"
    if facts.platform.startswith("win"):
        return f"Install NVIDIA's driver {least} or later, and restart."
    return f"sudo apt install nvidia-driver-{least} (on Ubuntu), and restart."


def _driver(facts: MachineFacts) -> Iterator[Problem]:
    driver = facts.driver
    if not driver:
        fix = f"With an NVIDIA card: {_new_driver(facts, _LEAST_DRIVER[13])} A container needs `--gpus all`."
        yield Problem(NOTE, "There is no NVIDIA driver, so engines can be built, and not run.", fix)
        return
    if driver.get("error") == "CUDA_ERROR_NO_DEVICE":
        yield Problem(NOTE, "No GPU is visible.", "Check `nvidia-smi`, and unset CUDA_VISIBLE_DEVICES.")
    elif "error" in driver:
        fix = "Restart, as after any update of the driver. If `nvidia-smi` then fails, install the driver again."
        yield Problem(ERROR, f"The driver does not start: {driver['error']}.", fix)
    runs = trt.release(driver.get("cuda", "99"))[0]
    if newer := {name: major for name, major in cuda_majors(facts).items() if major > runs}:
        needed = max(newer.values())
        fix = _new_driver(facts, _LEAST_DRIVER.get(needed, _LEAST_DRIVER[13]))
        if runs >= 12 and newer.keys() - {"torch"}:
            fix += f" Or keep the driver: {_swap(newer, runs, facts)}"
        what = f"The driver is too old: it runs CUDA {driver['cuda']}, and {', '.join(newer)} need CUDA {needed}."
        yield Problem(ERROR, what, fix)


def _gpu(facts: MachineFacts) -> Iterator[Problem]:
    """Only NVIDIA's lower bounds are known here. The trial engine shows any other refusal."""
    for backend in backends.every():
        title, library = backend.title, facts.libraries.get(backend.title)
        if not library or not library.version:
            continue
        if trt.release(library.version) < backend.oldest:
            oldest = ".".join(map(str, backend.oldest))
            upgrade = f'{_PIP} install --upgrade "{library.package}>={oldest}"'
            upgrade = "Upgrade to JetPack 6 or later." if facts.jetson else upgrade
            fix = f"{upgrade}\nThen rebuild each engine: trt-pipeline convert model.onnx -o model.trt"
            yield Problem(ERROR, f"{title} {library.version} is too old; {oldest} or later is needed.", fix)
            continue
        least = backend.least_compute_capability(library.version)
        for gpu in facts.driver.get("gpus", ()):
            if (capability := trt.release(gpu["compute_capability"])) < least:
                what = f"{title} {library.version} does not support {gpu['name']} ({gpu['compute_capability']})."
                volta = f'{_PIP} install "tensorrt-cu12==10.4.*" "cuda-bindings==12.*"'
                pascal = f'{_PIP} install "tensorrt==8.6.*" "cuda-bindings==12.*"'
                fix = volta if capability >= (7, 0) else pascal if capability >= (6, 0) else "Use a newer GPU."
                yield Problem(ERROR, what, fix)


def _cuda_flavours(facts: MachineFacts) -> Iterator[Problem]:
    major, families = _major(facts), dict[str, dict[str, int]]()
    for found in filter(None, map(_FLAVOURED.fullmatch, facts.packages)):
        families.setdefault(found["base"], {})[found[0]] = int(found["major"])
    twins = {name: n for family in families.values() if len({*family.values()}) > 1 for name, n in family.items()}
    if twins:
        what = f"cu12 is mixed with cu13: {', '.join(twins)} overwrite each other's files."
        yield Problem(ERROR, what, _swap(twins, major, facts))
    majors = cuda_majors(facts)
    if (
        not twins
        and len({*majors.values()}) > 1
        and (others := [n for n in majors if majors[n] != major and n != "torch"])
    ):
        listed = ", ".join(f"{name} is for CUDA {number}" for name, number in majors.items())
        yield Problem(WARNING, f"cu12 is mixed with cu13: {listed}.", _swap(others, major, facts))


def _libraries(facts: MachineFacts) -> Iterator[Problem]:
    if not any(facts.libraries.get(title, Library("")).installed for title in trt.TITLES.values()):
        fix = "python3 -m venv --system-site-packages .venv" if facts.jetson else f"{_PIP} install tensorrt-rtx"
        yield Problem(ERROR, "No TensorRT is installed in this environment.", fix)
    for title, library in facts.libraries.items():
        if library.error:
            yield Problem(
                ERROR, f"{title} cannot be imported: {library.error}", remedy(library.error, library.package, facts)
            )
        elif not library.installed and not library.use:
            yield Problem(ERROR, f"{title} is not installed.", f"{_PIP} install {library.package}")


def remedy(error: str, package: str, facts: MachineFacts) -> str:
    """Return the command for a library that does not load: by the file that it misses, where it names one."""
    major, again = _major(facts), f"{_PIP} install --force-reinstall --no-cache-dir"
    missing = " ".join(_MISSING_FILE.findall(error)).lower()
    numbered = re.search(r"(?:cublas(?:lt)?|cudart)(?:\.so\.|64_)(\d+)", missing)
    suffix = "" if (own := int(numbered[1]) if numbered else major) >= 13 else f"-cu{own}"  # CUDA 13's have none
    cudnn = re.search(r"cudnn\w*?(?:\.so\.|64_)(\d+)", missing)
    pin = f"=={cudnn[1]}.*" if cudnn else ""
    fixes = {
        "zlibwapi": "conda install --channel conda-forge zlib-wapi, or put zlibwapi.dll in a folder on PATH.",
        "cublas": f"{_PIP} install nvidia-cublas{suffix}",
        "cudart": f"{_PIP} install nvidia-cuda-runtime{suffix}",
        "cudnn": f'{_PIP} install "nvidia-cudnn-cu{major}{pin}"',
        "tensorrt_rtx": f"{again} tensorrt-rtx-cu{major}",
        "nvinfer": "sudo apt install --reinstall tensorrt" if facts.jetson else f"{again} tensorrt-cu{major}",
        "libcuda.so": _new_driver(facts, _LEAST_DRIVER[major]),
    }
    return next((fix for name, fix in fixes.items() if name in missing), f"{again} {package}")


def _python(facts: MachineFacts) -> Iterator[Problem]:
    for name, built_for in facts.foreign_wheels.items():
        fix = f"{_PIP} install --force-reinstall --no-deps {name}=={facts.packages[name]}"
        yield Problem(ERROR, f"{name} is a wheel for Python {built_for}, and this is {facts.python}.", fix)
    if not facts.prefix_on_path or Path(facts.prefix_on_path).resolve() != Path(facts.prefix).resolve():
        found = f"is that of {facts.prefix_on_path}" if facts.prefix_on_path else "is missing"
        windows = facts.platform.startswith("win")
        fix = f'"{facts.prefix}\\Scripts\\activate"' if windows else f'export PATH="{facts.prefix}/bin:$PATH"'
        yield Problem(WARNING, f"DVC runs the `python` on PATH, which {found}; trt-pipeline is in {facts.prefix}.", fix)


def _pycuda(facts: MachineFacts) -> Iterator[Problem]:
    pycuda = facts.libraries.get("PyCUDA")
    if pycuda and not pycuda.works and not facts.cuda_header:
        toolkit = (
            "winget install Nvidia.CUDA" if facts.platform.startswith("win") else "sudo apt install nvidia-cuda-toolkit"
        )
        what = "PyCUDA compiles from source, and would not find cuda.h. trt-pipeline does not need it."
        yield Problem(NOTE, what, f"{toolkit}, or set CUDA_ROOT to your toolkit; then {_PIP} install pycuda")
