"""Makes a network on every rank, from a pretrained model or a saved one."""

from pathlib import Path

from roundel.errors import UsageError
from roundel.recipes import framework
from roundel.recipes.models import catalog, pretrained
from roundel.recipes.models.catalog import IMAGES, TEXT, Source
from roundel.recipes.models.description import MODEL_FILE, Description
from roundel.recipes.models.network import ModelOptions, Network
from roundel.recipes.ranks import leader_first, on_all, on_root, say


def identify(options: ModelOptions, use_case: str | None) -> Source:
    """Finds the model and checks the flags against it, without loading it."""

    def find() -> Source:
        source = pretrained.identify(catalog.find_source(options.model_name), options.weights)
        if use_case not in (None, source.use_case):
            raise UsageError(f"{source.name} is a model for {source.use_case}, not {use_case}")
        for flag, value, serves in (
            ("--image-size", options.image_size, IMAGES),
            ("--resize", options.resize, IMAGES),
            ("--max-seq-length", options.max_seq_length, TEXT),
            ("--hf_bert_tokenizer", options.hf_bert_tokenizer, TEXT),
        ):
            if value is not None and source.use_case != serves:
                raise UsageError(f"{flag} is for {serves}, and {source.name} is not")
        if not source.application:
            framework.require("keras_hub", "safetensors")
        return source

    return on_root(find)


def build(source: Source, options: ModelOptions, classes: int) -> Network:
    """The output layer starts out untrained."""
    if catalog.is_tf_hub_url(options.model_name):
        say(f"TF Hub model: {source.name}, the same architecture, without TF Hub's own weights")
    say(f"Weights: {_origin(source, options.weights)}")
    with_weights = options.weights != pretrained.RANDOM
    if source.application:
        from roundel.recipes.models import images

        # Keras downloads while it builds.
        in_turn = leader_first if options.weights is None else on_all
        return in_turn(lambda: images.from_application(source, options, classes))
    folder = pretrained.fetch(source, with_weights)
    if source.use_case == IMAGES:
        from roundel.recipes.models import images

        return on_all(lambda: images.from_preset(folder, options, classes))

    from roundel.recipes.models import text

    tokenizer = folder
    if name := options.hf_bert_tokenizer:
        tokenizer = pretrained.fetch(on_root(lambda: _tokenizer_source(name)), with_weights=False)
    length = options.max_seq_length
    return on_all(lambda: text.from_preset(folder, tokenizer, with_weights, length, classes))


def _tokenizer_source(name: str) -> Source:
    source = catalog.find_source(name)
    if source.use_case == IMAGES:
        raise UsageError(f"--hf_bert_tokenizer {name} is an image model")
    return source


def _origin(source: Source, weights: str | None) -> str:
    if weights is not None:
        return weights
    if source.application:
        return f"ImageNet, from Keras Applications' {source.application}"
    return f"{source.repository}, from Hugging Face" if source.repository else str(source.folder)


def load_saved(folder: Path, description: Description) -> Network:
    import keras

    if description.input_size is None:
        raise UsageError(
            f"the model in {folder} takes tensors that your own pipeline prepares; "
            "load it with keras.saving.load_model"
        )
    network: Network
    with pretrained.loading(folder / MODEL_FILE):
        whole = keras.saving.load_model(folder / MODEL_FILE, compile=False)
        if description.takes_images:
            from roundel.recipes.models.images import ImageNetwork, from_format_1

            network = (from_format_1 if description.format_version == 1 else ImageNetwork)(whole)
        else:
            from roundel.recipes.models.text import TextNetwork

            network = TextNetwork(whole)
    if len(network.affine[1]) != len(description.class_names):
        raise UsageError(
            f"the model in {folder} has {len(network.affine[1])} classes, but its description "
            f"names {len(description.class_names)}"
        )
    return network
