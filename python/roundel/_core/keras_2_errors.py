"""Recognizes the errors with which Keras 3 answers a script that was written for Keras 2."""

import os
import re
import sys
import traceback

REMEDY = (
    "This is Keras 3; for a script that was written for Keras 2, `pip install tf-keras` and set "
    "TF_USE_LEGACY_KERAS=1"
)

# What Keras 3 says of arguments, files and tensors that Keras 2 accepted.
_REFUSALS = re.compile(
    r"Keras 3|unexpected keyword|has no attribute|Unrecognized keyword|\(s\) not recognized"
    r"|`\.keras`|`\.weights\.h5`|`save_format`|KerasTensor cannot be used as input"
)
# These were methods, and are lists.
_FORMER_METHOD_CALL = re.compile(r"\.(variables|weights)\(\s*\)")
_CLASS_AT_FAULT = re.compile(r"(\w+)(?:\.\w+\(\) got an unexpected|' object has no attribute)")


def is_one(error: BaseException) -> bool:
    """False where tf-keras could not help: it is in use, or the back end is not TensorFlow."""
    keras = sys.modules.get("keras")
    if keras is None or not str(getattr(keras, "__version__", "")).startswith("3."):
        return False
    if os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True"):
        return False
    if keras.backend.backend() != "tensorflow":
        return False
    # A graph that is being traced raises a new error, whose message quotes the script's lines.
    text = str(error)
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, TypeError) and "object is not callable" in text:
        return bool(_FORMER_METHOD_CALL.search(f"{frames[-1].line if frames else ''} {text}"))
    if isinstance(error, ImportError) and error.name:
        return _is_keras(error.name)
    if isinstance(error, AttributeError) and error.obj is not None:
        owner = error.obj if isinstance(error.obj, type) else type(error.obj)
        names = [getattr(error.obj, "__name__", ""), *(base.__module__ for base in owner.__mro__)]
        return any(_is_keras(str(name)) for name in names)
    is_from_keras = "keras" in text.lower() or any("/keras/" in each.filename for each in frames)
    return bool(_REFUSALS.search(text)) and (is_from_keras or _names_keras_class(text))


def _is_keras(module: str) -> bool:
    return module.removeprefix("tensorflow.").partition(".")[0] == "keras"


def _names_keras_class(message: str) -> bool:
    """For errors that Python itself raises, which have no frame within Keras."""
    return any(
        _is_keras(name) and isinstance(vars(module).get(owner), type)
        for owner in _CLASS_AT_FAULT.findall(message)
        for name, module in list(sys.modules.items())
        if module is not None
    )
