"""The models that have short names, and what any model name refers to."""

import difflib
import re
from dataclasses import dataclass, replace
from pathlib import Path

from roundel.errors import UsageError

IMAGES = "image_classification"
TEXT = "text_classification"
USE_CASES = (IMAGES, TEXT)


@dataclass(frozen=True)
class Source:
    """Exactly one of `application`, `repository` and `folder` says where the model comes from."""

    name: str
    #: None until the model's configuration has been read.
    use_case: str | None = None
    application: str | None = None
    repository: str | None = None
    folder: Path | None = None
    image_size: int | None = None

    @property
    def hub(self) -> str:
        return "Keras Applications" if self.application else "Hugging Face"

    @property
    def folder_name(self) -> str:
        return re.sub(r"[^A-Za-z0-9_-]", "_", self.name)[:200]


# TF Hub's models: the name, the Keras application of the same architecture, the input size, and
# the model's part of its URL.
_TF_HUB = [
    ("resnet_v1_50", "ResNet50", 224, "resnet_v1_50"),
    ("resnet_v2_50", "ResNet50V2", 224, "resnet_v2_50"),
    ("resnet_v2_101", "ResNet101V2", 224, "resnet_v2_101"),
    ("mobilenet_v2_100_224", "MobileNetV2", 224, "mobilenet_v2_100_224"),
    *(
        (f"efficientnet_b{index}", f"EfficientNetB{index}", size, f"efficientnet/b{index}")
        for index, size in enumerate((224, 240, 260, 300, 380, 456, 528, 600))
    ),
    *(
        (f"efficientnetv2-{v}", f"EfficientNetV2{v.upper()}", size, rf"efficientnet_v2_\w+_{v}")
        for v, size in (("b0", 224), ("b1", 240), ("b2", 260), ("b3", 300), ("s", 384))
    ),
    ("inception_v3", "InceptionV3", 299, "inception_v3"),
    ("nasnet_large", "NASNetLarge", 331, "nasnet_large"),
]
_TF_HUB_URL = re.compile(r"https?://(www\.)?tfhub\.dev/", re.IGNORECASE)
_APPLICATIONS = [
    *(f"ConvNeXt{each}" for each in ("Tiny", "Small", "Base", "Large", "XLarge")),
    *(f"DenseNet{each}" for each in (121, 169, 201)),
    *(f"EfficientNetV2{each}" for each in ("B0", "B1", "B2", "B3", "S", "M", "L")),
    *("InceptionResNetV2", "InceptionV3", "MobileNet", "MobileNetV2"),
    *("NASNetLarge", "NASNetMobile"),
    *(f"ResNet{depth}{version}" for depth in (50, 101, 152) for version in ("", "V2")),
    *("VGG16", "VGG19", "Xception"),
]
_SIZES = {"Xception": 299} | {application: size for _, application, size, _ in _TF_HUB}
_IMAGE_REPOSITORIES = {f"resnet{n}": f"timm/resnet{n}.a1_in1k" for n in (18, 34, 50, 101, 152)}
_SMALL_BERTS = [
    f"L-{layers}_H-{width}_A-{width // 64}"
    for layers in range(2, 13, 2)
    for width in (128, 256, 512, 768)
]
_TEXT_REPOSITORIES = {
    "bert-base-cased": "google-bert/bert-base-cased",
    "bert-base-uncased": "google-bert/bert-base-uncased",
    "bert-large-uncased": "google-bert/bert-large-uncased",
    "distilbert-base-uncased": "distilbert/distilbert-base-uncased",
    "roberta-base": "FacebookAI/roberta-base",
    **{f"google_bert_uncased_{each}": f"google/bert_uncased_{each}" for each in _SMALL_BERTS},
}
_REPOSITORY_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)

MODELS = {
    source.name: source
    for source in (
        *(Source(name, IMAGES, each, image_size=size) for name, each, size, _ in _TF_HUB),
        *(Source(each, IMAGES, each, image_size=_SIZES.get(each, 224)) for each in _APPLICATIONS),
        *(Source(name, IMAGES, repository=each) for name, each in _IMAGE_REPOSITORIES.items()),
        *(Source(name, TEXT, repository=each) for name, each in _TEXT_REPOSITORIES.items()),
    )
}


def is_tf_hub_url(name: str) -> bool:
    return _TF_HUB_URL.match(name) is not None


def find_source(name: str) -> Source:
    """A listed name comes before a folder of that name, which may well be an earlier output."""
    if name in MODELS:
        return MODELS[name]
    if is_tf_hub_url(name):
        return MODELS[_name_at_tf_hub(name)]
    path = Path(name).expanduser()
    if name and path.is_dir():
        return Source(path.resolve().name, folder=path)
    repository = re.sub(r"^(hf://|https://huggingface\.co/)", "", name).rstrip("/")
    if _REPOSITORY_ID.fullmatch(repository):
        listed = [each for each in MODELS.values() if each.repository == repository]
        source = listed[0] if listed else Source(repository, repository=repository)
        return replace(source, name=repository)
    by_lower_case = {each.lower(): each for each in MODELS}
    close = difflib.get_close_matches(name.lower(), by_lower_case)
    hint = f"did you mean {' or '.join(by_lower_case[each] for each in close)}? " if close else ""
    raise UsageError(
        f"{name!r} is not a listed model, a Hugging Face id (owner/name) or a folder; "
        f"{hint}`roundel list models` shows the names"
    )


def _name_at_tf_hub(url: str) -> str:
    for name, _, _, part in _TF_HUB:
        if re.search(f"/{part}(/|$)", url):
            return name
    if match := re.search(r"/bert_en_uncased_(L-\d+_H-\d+_A-\d+)(/|$)", url):
        full_size = {
            "L-12_H-768_A-12": "bert-base-uncased",
            "L-24_H-1024_A-16": "bert-large-uncased",
        }
        name = full_size.get(match[1], f"google_bert_uncased_{match[1]}")
        if name in MODELS:
            return name
    raise UsageError(
        f"{url} is not the TF Hub address of a listed model; `roundel list models` shows those"
    )
