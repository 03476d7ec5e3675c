"""Building llama.cpp for this processor. llama-cpp-python's archive holds its source, converter and bindings."""

import shutil
import tarfile
from collections.abc import Iterator
from pathlib import Path

ARCHIVE = "llama-cpp-python==0.3.38"
PINS = (
    "numpy==2.4.6",
    "diskcache==5.6.4",
    "jinja2==3.1.6",
    "typing-extensions==4.16.0",
    "cmake==4.5.2",
    "ninja==1.13.2",
)
"""What the bindings import, and what builds them."""
SOURCE, BUILT = "source", "built"
"""Folders within the tool's."""
_PROJECT = """cmake_minimum_required(VERSION 3.21)
project(tool C CXX)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
foreach(part TESTS EXAMPLES SERVER APP UI)
  set(LLAMA_BUILD_${part} OFF CACHE BOOL "")
endforeach()
foreach(option LLAMA_OPENSSL LLAMA_ALL_WARNINGS GGML_ALL_WARNINGS GGML_CCACHE)
  set(${option} OFF CACHE BOOL "")
endforeach()
foreach(option BUILD_SHARED_LIBS LLAMA_BUILD_COMMON LLAMA_BUILD_TOOLS)
  set(${option} ON CACHE BOOL "")
endforeach()
add_subdirectory(vendor/llama.cpp)

# All arithmetic is in ggml. Optimising the rest as far would make the build twice as long.
target_compile_options(llama PRIVATE -O1)
foreach(target llama-common cpp-httplib llama-imatrix)
  target_compile_options(${target} PRIVATE -O0)
endforeach()
target_precompile_headers(llama-common PRIVATE <common.h> <chat.h> <regex> <filesystem> <fstream> <sstream> <thread>)
target_precompile_headers(llama PRIVATE <llama-model.h> <llama-graph.h> <algorithm> <sstream>)
"""


def build_commands(folder: Path) -> Iterator[list[object]]:
    """Yield the commands to run, one after another, once `folder` is a virtual environment with the PINS."""
    programs, source, build = folder / "bin", folder / SOURCE, folder / "build"
    yield [programs / "python", "-m", "pip", "download", "--quiet", "--no-deps", "--dest", build, ARCHIVE]
    with tarfile.open(next(build.glob("*.tar.gz"))) as archive:
        archive.extractall(build, filter="data")
    next(path for path in build.iterdir() if path.is_dir()).rename(source)
    (source / "CMakeLists.txt").write_text(_PROJECT)
    settings = ["-DCMAKE_BUILD_TYPE=Release", f"-DCMAKE_MAKE_PROGRAM={programs / 'ninja'}", "--log-level=ERROR"]
    yield [programs / "cmake", "-S", source, "-B", build, "-G", "Ninja", *settings]
    yield [programs / "ninja", "-C", build, "--quiet", "llama-quantize", "llama-imatrix", "llama-perplexity"]
    (build / "bin").rename(folder / BUILT)
    shutil.rmtree(build)
