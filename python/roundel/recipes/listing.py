"""`roundel list`."""

import argparse

from roundel.errors import UsageError
from roundel.recipes.flags import given
from roundel.recipes.framework import BACKENDS
from roundel.recipes.models.catalog import MODELS, USE_CASES

_TITLES = {"tensorflow": "TensorFlow", "pytorch": "PyTorch", "jax": "JAX"}
_RULE = "-" * 30


def print_list(flags: argparse.Namespace) -> None:
    if flags.subject != "models":
        if stray := given(flags, "framework", "use_case", "verbose", "markdown"):
            raise UsageError(f"{stray[0]} is for `list models`")
        print("\n".join(USE_CASES if flags.subject == "use_cases" else BACKENDS))
        return
    framework = _TITLES[flags.framework or "tensorflow"]
    for use_case in [flags.use_case] if flags.use_case else USE_CASES:
        title = use_case.replace("_", " ")
        if flags.markdown:
            print(f"## {title.title()}\n\n| Model name | Framework | Model Hub |\n|---|---|---|")
        else:
            print(f"{_RULE}\n{title.upper()}\n{_RULE}")
        for name in sorted(MODELS, key=str.lower):
            model = MODELS[name]
            if model.use_case != use_case:
                continue
            if flags.markdown:
                print(f"| {name} | {framework} | {model.hub} |")
                continue
            print(f"{name} ({framework} model from {model.hub})")
            if flags.verbose:
                print(
                    f"    source: {model.repository or f'keras.applications.{model.application}'}"
                )
                if model.image_size:
                    print(f"    image_size: {model.image_size}")
        print()
