"""Turns Metal into C++ for OpenCL, the clang dialect nearest to it. Rewrites keep line numbers."""

import re

from .errors import HEADER_BASE, SOURCE_BASE, CompileError

MAX_BUFFERS = 31
END_OF_LIBRARY = "struct emu_end_of_library;\n"
END_OF_PRELUDE = "struct emu_end_of_prelude;\n"

# Offsets, in words, into `Attributes` of runtime.c.
ATTRIBUTES = {
    "thread_position_in_grid": 0,
    "thread_position_in_threadgroup": 3,
    "threadgroup_position_in_grid": 6,
    "threadgroups_per_grid": 9,
    "threads_per_grid": 12,
    "threads_per_threadgroup": 15,
    "dispatch_threads_per_threadgroup": 18,
    "thread_index_in_threadgroup": 21,
    "thread_index_in_simdgroup": 22,
    "simdgroup_index_in_threadgroup": 23,
    "simdgroups_per_threadgroup": 24,
    "threads_per_simdgroup": 25,
    "thread_execution_width": 25,
}

_BUFFER = re.compile(r"  (.*)([*&]) (\w+) \[\[buffer\((\d+)\)")
_SCALAR = r"(?:u?char|u?short|u?int|u?long|half|b?float)"
# frag_t is the vector alias of MLX's matrix kernels, which the calibration tests run.
_VECTOR = rf"(?:(?:metal::)?(?:packed_)?(?:{_SCALAR}[234]|vec<[^<>;]*>)|frag_t)"
_POINTER = r"(?:const )?(?:__global|__local|constant) [^();]*\*\s*"
_REWRITES = [
    (r"\[\[function_constant\(\d+\)\]\]", "= {}"),
    (r"\[\[kernel\]\]", ""),
    # clang lowers the alignment of `(device uint*)block->bytes` to the member's, which would
    # hide a misaligned load. A unary plus stops that.
    (
        rf"((?<![\w>])\({_POINTER}\)|reinterpret_cast<{_POINTER}>\()(?=\s*(?!nullptr)[\w(&])",
        r"\1+",
    ),
    # clang has no cast from half to bfloat.
    (r"static_cast<bfloat16_t>", "(bfloat16_t)static_cast<float>"),
    # Vector constructors: float4(...), static_cast<float4>(...) and float4 v(...).
    (rf"(?<![\w:])(?<!operator )({_VECTOR})\s*\(", r"metal::emu_make<\1>("),
    (rf"static_cast<({_VECTOR})>", r"metal::emu_make<\1>"),
    (rf"(?<![\w:])({_VECTOR}) (?!__)(\w+)\((?![^;{{]*\{{)", r"\1 \2 = metal::emu_make<\1>("),
]
_THREADGROUP_VARIABLE = re.compile(
    r"\b__local\s+([\w:]+(?:<[^;()]*?>)?)\s+(\w+)((?:\s*\[[^\];]*\])*)\s*;"
)


def _split(generated: str, header: str) -> tuple[str, str, str]:
    """MLX's text for one variant -> its signature, its body, and its template instance or ''."""
    function, _, instance = generated[len(header) :].partition("\ntemplate [[host_name(")
    signature, _, body = function.partition(") {\n")
    return signature, body, instance.rpartition(") ")[2].rstrip(";\n")


def buffer_names(generated: str, header: str) -> list[str]:
    return [name for _, _, name, _ in _BUFFER.findall(_split(generated, header)[0])]


def translation_unit(name: str, generated: str, header: str) -> str:
    """The text that a Mac compiles, plus the entry point that runtime.c calls for each thread."""
    signature, body, instance = _split(generated, header)
    arguments = [
        f"{'*' if kind == '&' else ''}({ctype}*)emu_buffers[{slot}]"
        for ctype, kind, _, slot in _BUFFER.findall(signature)
    ]
    if len(arguments) > MAX_BUFFERS:
        raise CompileError(f"{len(arguments)} buffers; Metal allows {MAX_BUFFERS}")
    for ctype, attribute in re.findall(r"  (uint3?) (\w+) \[\[", signature):
        if attribute not in ATTRIBUTES:
            raise CompileError(f"the emulator does not implement {attribute}")
        words = range(3 if ctype == "uint3" else 1)
        values = ", ".join(f"emu_attributes[{ATTRIBUTES[attribute] + i}]" for i in words)
        arguments.append(f"{ctype}{{{values}}}")
    return (
        f"#include <metal_stdlib>\n{END_OF_LIBRARY}"
        f'#include "mlx/backend/metal/kernels/utils.h"\n{END_OF_PRELUDE}'
        f'#line {HEADER_BASE + 1} "header"\n{header}\n'
        f'#line 1 "signature"\n{signature}) {{\n'
        f'#line {SOURCE_BASE + 1} "source"\n{body}\n'
        '#line 1 "entry"\n'
        'extern "C" void emu_entry(const thread ulong* emu_buffers, '
        "const thread uint* emu_attributes) {\n"
        f"  {instance or name}({', '.join(arguments)});\n}}\n"
    )


def rewrite(text: str) -> str:
    """Replace, in preprocessed text, the forms of Metal that clang lacks."""
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    # Constructors lose `thread`, because clang builds members and temporaries in no address space.
    if structs := "|".join(sorted(set(re.findall(r"\b(?:struct|class) (\w+)", text)))):
        text = re.sub(rf"(\b(?:{structs})\([^()]*\)\s*)__private", r"\1", text)
    return _THREADGROUP_VARIABLE.sub(_allocate_threadgroup_variable, text)


def _allocate_threadgroup_variable(match: re.Match[str]) -> str:
    # OpenCL allows these only at the top of a non-template kernel, so the runtime allocates them.
    ctype, name, dimensions = match.groups()
    alias = f"emu_type_of_{name}"
    return (
        f"typedef {ctype} {alias}{dimensions}; __local {alias}& {name} = "
        f"*(__local {alias}*)emu_threadgroup_variable({match.start()}, sizeof({alias}));"
    )


def rewrite_prelude(text: str) -> str:
    """As `rewrite`, for our library and MLX's prelude, which also calls Apple's builtins."""
    library = set(re.findall(r"(\w+)\(", text.partition(END_OF_LIBRARY)[0]))
    text = re.sub(r",(\s*)__METAL_\w+_MATH__", r"\1", text)
    text = re.sub(
        r"\b__metal_(\w+)",
        lambda m: f"metal::{m[1]}" if m[1] in library else "emu_not_implemented",
        text,
    )
    return rewrite(text)
