"""attnd._library mirrors attnd.h: its constants, its structs and its prototypes.

The names and types are parsed from the header. Values, offsets and sizes come from the C compiler.
"""

import ctypes
import re
import subprocess

import pytest

from attnd import _library as lib
from attnd._errors import BY_CODE
from daemons import ROOT

HEADER = ROOT / "client/c/include/attnd.h"
SOURCE = re.sub(r"/\*.*?\*/", "", HEADER.read_text(), flags=re.DOTALL)

MIRRORS = {
    "attnd_error": lib.LastError,
    "attnd_options": lib.Options,
    "attnd_report": lib.NanReport,
    "attnd_pages": lib.Pages,
    "attnd_device_pages": lib.DevicePages,
    "attnd_layer": lib.Layer,
    "attnd_cache_config": lib.CacheConfig,
    "attnd_cache_stats": lib.CacheStats,
    "attnd_sequence_options": lib.SequenceOptions,
    "attnd_sequence_info": lib.SequenceInfo,
    "attnd_step_options": lib.StepOptions,
    "attnd_paths": lib.Paths,
}
# The binding fills these in, and is compiled against the header.
IN_BINDING = {"attnd_tensor", "attnd_attention", "attnd_gradients", "attnd_runtime"}
IN_BINDING |= {"attnd_device_offsets"}
NOT_BOUND = {
    *("attnd_forward", "attnd_forward_paged", "attnd_backward", "attnd_step_layer"),  # likewise
    *("attnd_forward_device_pages", "attnd_decode_plan_layer"),  # likewise
    *("attnd_forward_device_offsets", "attnd_backward_device_offsets"),  # likewise
    "attnd_alloc_device",  # Python uses the DLPack form
    "attnd_version",  # lib.VERSION
}

ENUMS = {
    name: re.findall(r"ATTND_\w+", body)
    for body, name in re.findall(r"typedef enum \{([^}]*)\} (\w+);", SOURCE)
}
MACROS = re.findall(r"#define (ATTND_\w+) \(?-?\d", SOURCE)
SCALARS = {
    "bool": ctypes.c_bool,
    "char": ctypes.c_char,
    "int": ctypes.c_int,
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "uint64_t": ctypes.c_uint64,
    "attnd_id": ctypes.c_uint64,
    "size_t": ctypes.c_size_t,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "void": None,
    **dict.fromkeys(ENUMS, ctypes.c_int),
}


def parse(declaration):
    """`const int64_t *a, b[4]` gives {"a": ("int64_t*", 0), "b": ("int64_t", 4)}."""
    base, rest = re.fullmatch(r"\s*(?:const )?(\w+)(.*)", declaration, re.DOTALL).groups()
    parts = (re.fullmatch(r"\s*(\**)(\w+)(?:\[(\d+)\])?\s*", each) for each in rest.split(","))
    return {part[2]: (base + part[1], int(part[3] or 0)) for part in parts}


STRUCTS = {
    name: {field: kind for each in body.split(";")[:-1] for field, kind in parse(each).items()}
    for body, name in re.findall(r"typedef struct \{([^}]*)\} (\w+);", SOURCE)
    if name not in IN_BINDING
}
PROTOTYPES = re.findall(r"^ATTND_API ([^(;]*)\(([^)]*)\);", SOURCE, re.MULTILINE)


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    """The value of each C expression that the tests need, by its text."""
    expressions = [*MACROS, *(name for names in ENUMS.values() for name in names)]
    for name, fields in STRUCTS.items():
        expressions.append(f"sizeof({name})")
        for field in fields:
            expressions += [f"offsetof({name}, {field})", f"sizeof((({name} *)0)->{field})"]
    prints = "".join(f'printf("%ld\\n", (long)({each}));' for each in expressions)
    program = tmp_path_factory.mktemp("mirror") / "layout"
    source = f'#include <stdio.h>\n#include "{HEADER}"\nint main(void) {{ {prints} }}'
    subprocess.run(["cc", "-xc", "-", "-o", program], input=source, text=True, check=True)
    values = map(int, subprocess.check_output([program]).split())
    return dict(zip(expressions, values, strict=True))


def ctypes_for(kind, length=0):
    """The ctypes types that may mirror a C type."""
    if not kind.endswith("*"):
        return {SCALARS[kind] * length if length else SCALARS[kind]}
    if kind[:-1] in MIRRORS:
        return {ctypes.c_void_p, ctypes.POINTER(MIRRORS[kind[:-1]])}
    # An array of int64_t is passed as bytes.
    return {ctypes.c_void_p, *([ctypes.c_char_p] if kind in ("char*", "int64_t*") else [])}


def test_the_whole_header_is_parsed_and_mirrored():
    assert len(STRUCTS) + len(IN_BINDING) == len(re.findall(r"\bstruct\s*\w*\s*\{", SOURCE))
    assert len(ENUMS) == len(re.findall(r"\benum\b", SOURCE))
    assert len(PROTOTYPES) == SOURCE.count("ATTND_API") - 1  # less its definition
    assert set(STRUCTS) == set(MIRRORS)


def test_constants_have_the_header_s_values(compiler):
    errors = set(ENUMS["attnd_code"]) - {"ATTND_OK", "ATTND_PENDING"}
    by_class = {
        "ATTND" + re.sub("([A-Z])", r"_\1", kind.__name__.removesuffix("Error")).upper(): code
        for code, kind in BY_CODE.items()
    }
    assert by_class == {name: compiler[name] for name in errors}
    assert compiler["ATTND_OK"] == 0  # which Python tests by truth
    for name in {*MACROS, *(n for names in ENUMS.values() for n in names)} - errors - {"ATTND_OK"}:
        assert getattr(lib, name.removeprefix("ATTND_")) == compiler[name], name


@pytest.mark.parametrize("name", MIRRORS)
def test_a_ctypes_struct_has_the_header_s_fields(compiler, name):
    mirror = MIRRORS[name]
    fields = [each for kind in reversed(mirror.__mro__) for each in vars(kind).get("_fields_", ())]
    assert [field for field, _ in fields] == list(STRUCTS[name])
    assert ctypes.sizeof(mirror) == compiler[f"sizeof({name})"]
    for field, kind in fields:
        assert kind in ctypes_for(*STRUCTS[name][field]), field
        assert getattr(mirror, field).offset == compiler[f"offsetof({name}, {field})"], field
    if "size" in STRUCTS[name]:
        assert mirror().size == ctypes.sizeof(mirror)


def test_functions_have_the_header_s_prototypes():
    bound = {each.__name__: each for each in vars(lib).values() if hasattr(each, "argtypes")}
    declared = set()
    for head, parameters in PROTOTYPES:
        [(name, result)] = parse(head).items()
        declared.add(name)
        if name not in NOT_BOUND:
            listed = [] if parameters == "void" else parameters.split(",")
            kinds = [result, *(kind for each in listed for kind in parse(each).values())]
            mirrored = [bound[name].restype, *bound[name].argtypes]
            assert len(mirrored) == len(kinds), name
            assert all(a in ctypes_for(*b) for a, b in zip(mirrored, kinds, strict=True)), name
    assert set(bound) - {"free"} == declared - NOT_BOUND  # `free` is libc's
