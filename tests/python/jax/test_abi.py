"""Holds our declarations of XLA's C interface to the headers that the frameworks ship."""

import importlib.util
import subprocess
from pathlib import Path

import pytest

from harness import ROOT

# Ours, theirs, and the fields as "ours=theirs" where the names differ.
HEAD = "header.struct_size=struct_size header.extensions=extension_start"
STRUCTS = [
    ("Version", "Api_Version", f"{HEAD} major=major_version minor=minor_version"),
    ("Metadata", "Metadata", "struct_size version=api_version traits"),
    (
        "MetadataExtension",
        "Metadata_Extension",
        "base.type=extension_base.type base.next=extension_base.next metadata",
    ),
    ("Text", "ByteSpan", "data=ptr size=len"),
    ("Scalar", "Scalar", "type=dtype value"),
    ("Array", "Array", "type=dtype size data"),
    ("Buffer", "Buffer", "type=dtype data axes=rank lengths=dims"),
    ("Buffers", "Args", "size kinds=types items=args"),
    ("Buffers", "Rets", "size kinds=types items=rets"),
    ("Attributes", "Attrs", "size types names values=attrs"),
    (
        "CallFrame",
        "CallFrame",
        f"{HEAD} api context=ctx stage operands=args results=rets attributes=attrs",
    ),
    ("NewError", "Error_Create_Args", f"{HEAD} message code=errc"),
    ("ErrorDetails", "Error_{details}_Args", f"{HEAD} error message"),
    ("SpentError", "Error_Destroy_Args", f"{HEAD} error"),
    ("StreamQuery", "Stream_Get_Args", f"{HEAD} context=ctx stream"),
    ("Registration", "Handler_Register_Args", f"{HEAD} name platform execute=bundle.execute"),
    (
        "Api",
        "Api",
        "version=api_version create_error=XLA_FFI_Error_Create "
        "describe_error=XLA_FFI_Error_{details} destroy_error=XLA_FFI_Error_Destroy "
        "register_handler=XLA_FFI_Handler_Register get_stream=XLA_FFI_Stream_Get",
    ),
]
# XLA reads or writes all of these, so ours must be no shorter.
ALLOCATED_BY_US = {"NewError", "ErrorDetails", "SpentError", "StreamQuery", "Registration"}
ENUMS = [
    ("ExtensionType", "Extension", "Metadata"),
    ("Stage", "ExecutionStage", "Execute=EXECUTE"),
    ("AttributeType", "AttrType", "Array=ARRAY Scalar=SCALAR String=STRING"),
    (
        "ErrorCode",
        "Error_Code",
        "Unknown=UNKNOWN InvalidArgument=INVALID_ARGUMENT ResourceExhausted=RESOURCE_EXHAUSTED "
        "FailedPrecondition=FAILED_PRECONDITION",
    ),
    (
        "DataType",
        "DataType",
        "Bool=PRED Int8=S8 Int16=S16 Int32=S32 Int64=S64 Uint8=U8 Uint16=U16 Uint32=U32 "
        "Uint64=U64 Float16=F16 Float32=F32 Float64=F64 Bfloat16=BF16 Token=TOKEN",
    ),
]


def pairs(text):
    return [(each.split("=")[0], each.split("=")[-1]) for each in text.split()]


def claims():
    yield "kMajorVersion == XLA_FFI_API_MAJOR"
    for ours, theirs, fields in STRUCTS:
        for own, their in pairs(fields):
            yield f"offsetof({ours}, {own}) == offsetof(XLA_FFI_{theirs}, {their})"
            yield f"sizeof({ours}().{own}) == sizeof(XLA_FFI_{theirs}().{their})"
        if ours in ALLOCATED_BY_US:
            yield f"sizeof({ours}) >= sizeof(XLA_FFI_{theirs})"
    for ours, theirs, values in ENUMS:
        for own, their in pairs(values):
            yield f"int({ours}::k{own}) == XLA_FFI_{theirs}_{their}"


@pytest.mark.parametrize("package", ["jaxlib", "tensorflow"])
def test_declarations_match_the_header(package):
    folder = Path(importlib.util.find_spec(package).origin).parent
    header = folder / "include/xla/ffi/api/c_api.h"
    details = "GetDetails" if "Error_GetDetails" in header.read_text() else "GetMessage"
    source = '#include "bindings/xla/abi.h"\nusing namespace roundel::xla::abi;\n' + "".join(
        f"static_assert({claim.format(details=details)});\n" for claim in claims()
    )
    flags = ["-std=c++20", "-fsyntax-only", "-fpermissive", "-I", ROOT / "src", "-include", header]
    compiled = subprocess.run(
        ["g++", *flags, "-xc++", "-"], input=source, capture_output=True, text=True, timeout=60
    )
    assert compiled.returncode == 0, compiled.stderr
