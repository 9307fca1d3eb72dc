"""Sets the null device up under build/nullcuda, if that has not been done, and runs Python on it.

The result is a virtual environment with torch's CUDA build and the stand-in libraries. Every other package comes from
the Python that runs this file. Children inherit the device, whether they start `sys.executable` or are Ray's workers.
"""

import fcntl
import hashlib
import os
import platform
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
HEADERS = ["nvidia-cuda-runtime==13.0.*", "nvidia-cuda-crt==13.0.*"]
RUNTIME = "libcudart.so.13"
# Opened by name at run time, so torch's libraries do not list them.
LOADED_LATER = {"libcuda.so.1", "libnvrtc.so.13", "libnvidia-ml.so.1"}
# The library that a symbol belongs to, by how its name begins. The first match counts.
OWNERS = {
    "cublasLt": "cublasLt", "cublas": "cublas", "cudnn": "cudnn", "cufft": "cufft", "curand": "curand",
    "cusparseLt": "cusparseLt", "cusparse": "cusparse", "cusolver": "cusolver", "cupti": "cupti", "cuFile": "cufile",
    "p?nccl": "nccl", "nvrtc": "nvrtc", "(__)?cuda": "cudart", "cu[A-Z]": "cuda", ".*nvshmem": "nvshmem_host",
}  # fmt: skip
STEP_SECONDS = 1200
CANNOT_RUN = 77  # the exit status that test harnesses take for a skip


def obstacle():
    """Why the null device cannot be set up on this machine, or None."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "the null device needs Linux on x86-64"
    missing = [program for program in ("gcc", "g++", "nm", "readelf") if not shutil.which(program)]
    return f"the null device needs {', '.join(missing)}" if missing else None


def call(*command):
    words = [str(word) for word in command]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, timeout=STEP_SECONDS).stdout


class Installation:
    def __init__(self):
        self.version = os.environ.get("NULLCUDA_TORCH") or metadata.version("torch").partition("+")[0]
        self.home = ROOT / "build" / "nullcuda" / f"{sys.implementation.cache_tag}-torch-{self.version}"
        self.python, self.lib = self.home / "bin" / "python", self.home / "stand-ins"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(self.home)}))
        self.torch = self.packages / "torch"
        self.include = self.packages / "nvidia" / "cu13" / "include"

    def bring_up_to_date(self):
        self.lib.mkdir(parents=True, exist_ok=True)
        with open(self.home / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # whoever holds it has deadlines on all that it runs
            self._once("packages", [], self._install_packages)
            self._once("libraries", [*HERE.glob("runtime/*"), *HERE.glob("libraries/*")], self._build_libraries)
            self._once("values", [HERE / "runtime" / "device.h", *HERE.glob("values/*")], self._build_values)

    def _once(self, name, sources, build):
        """Build a part unless it has been built from the same sources, for the same Python."""
        contents = b"".join(path.read_bytes() for path in sorted(sources))
        digest = hashlib.sha256(contents + sys.prefix.encode()).hexdigest()
        stamp = self.home / f"{name}.done"
        if not stamp.exists() or stamp.read_text() != digest:
            print(f"nullcuda: setting up the {name} for torch {self.version}", file=sys.stderr)
            build()
            stamp.write_text(digest)

    def _install_packages(self):
        venv.create(self.home, symlinks=True)
        pip = sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--no-compile", "--upgrade"
        call(*pip, "--target", self.packages, f"torch==={self.version}", *HEADERS)
        for real in self.include.parent.glob("lib/*"):  # only the headers are wanted
            real.unlink()
        lines = [f"import site; site.addsitedir({folder!r})" for folder in site.getsitepackages()]
        (self.packages / "outer.pth").write_text("\n".join([str(HERE.parent), *lines, ""]))
        with open(self.torch / "__init__.py", "a") as file:
            file.write("\n__import__('nullcuda').attach()\n")

    def _build_libraries(self):
        """Each library has what its source file defines. Any other function that torch names just succeeds."""
        names, symbols, versions = self._what_torch_links_to()
        objects = self._compile(HERE.glob("runtime/*.cpp"), "-O1")
        for name in sorted(names, key=lambda name: name != RUNTIME):
            short = re.match(r"lib([\w-]+)", name)[1]
            stubs, script = self.lib / f"{short}_stubs.c", self.lib / f"{short}.map"
            stubs.write_text("".join(f"__attribute__((weak)) int {s}() {{ return 0; }}\n" for s in symbols[short]))
            script.write_text(f"{versions.get(short, '')} {{ global: *; }};")
            own = objects if name == RUNTIME else self._compile(HERE.glob(f"libraries/{short}.cpp"), "-O1")
            runtime = [] if name == RUNTIME else ["-Wl,--no-as-needed", self.lib / RUNTIME]
            linking = "-shared", "-o", self.lib / name, f"-Wl,-soname,{name},--version-script,{script}"
            call("g++", "-fPIC", "-w", "-x", "c", stubs, "-x", "none", *own, *linking, *runtime)

    def _what_torch_links_to(self):
        """The libraries' file names; and by library, the symbols and their version."""
        names, symbols, versions = set(LOADED_LATER), defaultdict(set), {}
        libraries = list((self.torch / "lib").glob("*.so*"))
        for library in libraries:
            names.update(re.findall(r"NEEDED.*\[(lib(?:cu|nv|nccl).*)\]", call("readelf", "-d", library)))
            for symbol, version in re.findall(r" U (\w+)(?:@(\S+))?", call("nm", "-D", "--undefined-only", library)):
                for pattern, owner in OWNERS.items():
                    if re.match(pattern, symbol):
                        symbols[owner].add(symbol)
                        versions.update({owner: version} if version else {})
                        break
        symbols["cuda"].update(re.findall(r"\b(cu[A-Z]\w+)\b", (self.include / "cuda.h").read_text()))
        return names - {library.name for library in libraries}, symbols, versions

    def _build_values(self):
        options = f"-isystem{self.torch / 'include'}", "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE", "-DAT_PER_OPERATOR_HEADERS"
        objects = self._compile(HERE.glob("values/*.cpp"), "-O0", *options)
        torch = f"-L{self.torch / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_cuda"
        call("g++", "-shared", *objects, "-o", self.lib / "values.so", *torch, self.lib / RUNTIME)

    def _compile(self, sources, *options):
        def compiled(source):
            target = self.lib / f"{source.stem}.o"
            headers = f"-isystem{self.include}", f"-I{HERE / 'runtime'}"
            call("g++", "-std=c++20", "-fPIC", *headers, *options, "-c", source, "-o", target)
            return target

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(compiled, sources))

    def environment(self):
        search = [str(self.lib), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
        own = {"NULLCUDA_LIBRARIES": str(self.lib), "LD_LIBRARY_PATH": os.pathsep.join(search)}
        own |= {"TRITON_LIBCUDA_PATH": str(self.lib), "TRITON_CACHE_DIR": str(self.home.parent / "triton")}
        # Inductor's own launcher would go around the hook in Triton that gives a program its values.
        own |= {"TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": "0", "TORCHINDUCTOR_CACHE_DIR": str(self.home / "inductor")}
        return os.environ | own


if __name__ == "__main__":
    if reason := obstacle():
        print(f"Skipped: {reason}.", file=sys.stderr)
        sys.exit(CANNOT_RUN)
    installation = Installation()
    installation.bring_up_to_date()
    os.execve(installation.python, [str(installation.python), *sys.argv[1:]], installation.environment())
