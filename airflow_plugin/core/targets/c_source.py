"""A .tflite as C++ for a firmware that uses TFLite Micro: its array, its arena's size and its operator resolver."""

import re
from pathlib import Path

from airflow_plugin.core.backends.format import ModelFile
from airflow_plugin.core.backends.runtime import RuntimeOptions
from airflow_plugin.core.backends.tflite.micro_operators import registering_method
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.targets.tflite_micro import TfliteMicro

_FIRST_LINE = "// Written by Quantgate. Changes to this file are lost when it is written again."
_HEADER = """{first_line}
#ifndef {guard}
#define {guard}

#include <cstddef>

#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"

namespace {name} {{

extern const unsigned char kModel[];
constexpr std::size_t kModelBytes = {flash_bytes};

// The smallest arena that works on a 64-bit host with the reference kernels. Align it to 16 bytes.
// A chip's own kernels may need more, which arena_used_bytes() shows there.
constexpr std::size_t kArenaBytes = {arena_bytes};

using OpResolver = tflite::MicroMutableOpResolver<{operator_count}>;
TfLiteStatus RegisterOps(OpResolver& resolver);

}}  // namespace {name}

#endif  // {guard}
"""
_SOURCE = """{first_line}
#include "{header}"

namespace {name} {{

TfLiteStatus RegisterOps(OpResolver& resolver) {{
{registrations}
  return kTfLiteOk;
}}

alignas(16) const unsigned char kModel[] = {{
{content}
}};

}}  // namespace {name}
"""
_BYTES_IN_A_LINE = 16


def c_files(model: ModelFile, path: Path) -> dict[Path, str]:
    """Return the text of the source file at `path`, and of the header beside it."""
    header = path.with_suffix(".h")
    if header.exists() and not header.read_bytes().startswith(_FIRST_LINE.encode()):
        raise InputError(f"the header that goes with output would replace {header}; give output another name")
    if re.search(r'["\\\x00-\x1f]', header.name):
        raise InputError(f'output is "{path}", which C++ cannot include; leave out quotes and backslashes')
    with TfliteMicro() as target:
        facts = target.open(model, RuntimeOptions()).target
    assert facts and facts.operators is not None
    content = model.path.read_bytes()
    lines = (content[start : start + _BYTES_IN_A_LINE] for start in range(0, len(content), _BYTES_IN_A_LINE))
    name = "quantgate_" + re.sub("[^A-Za-z0-9]+", "_", path.stem).strip("_")
    values = dict(facts) | {
        "first_line": _FIRST_LINE,
        "name": name,
        "guard": f"{name.upper()}_H_",
        "header": header.name,
        "operator_count": len(facts.operators),
        "registrations": "\n".join(
            f"  TF_LITE_ENSURE_STATUS(resolver.{registering_method(kind)}());" for kind in facts.operators
        ),
        "content": "\n".join(f"  0x{line.hex(' ').replace(' ', ', 0x')}," for line in lines),
    }
    return {path: _SOURCE.format_map(values), header: _HEADER.format_map(values)}
