import base64
import io
import re
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient
from PIL import Image

from harness import ROOT, environment

NOTEBOOK = ROOT / "examples" / "distributed_inference.ipynb"
SMALL = """
batch_sizes = {"ResNet50": 2, "MobileNet": 4}
image_size, timed_batches, training_images = 32, 3, 1000
"""


def test_it_is_valid_and_stores_no_outputs():
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [(cell.outputs, cell.execution_count) for cell in code] == [([], None)] * 5


@pytest.mark.long
@pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(), reason="needs dataset-fashion-mnist"
)
def test_it_runs_at_a_small_size(tmp_path):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    (parameters,) = (c for c in notebook.cells if "parameters" in c.metadata.get("tags", ()))
    parameters.source += SMALL
    client = NotebookClient(
        notebook, timeout=300, resources={"metadata": {"path": NOTEBOOK.parent}}
    )
    client.execute(env=environment({"IPYTHONDIR": str(tmp_path)}))

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    text = "".join(output.get("text", "") for output in outputs)
    assert re.findall(r"^Rank (\d): ", text, re.MULTILINE) == ["0", "1"]
    rates = re.findall(r"(\w+) on (\d) device\(s\): (\S+) images/s each, (\S+) in total", text)
    assert [each[:2] for each in rates] == [(m, n) for n in "12" for m in ("ResNet50", "MobileNet")]
    for _, count, each, total in rates:
        assert 0 < float(total) == pytest.approx(int(count) * float(each), abs=0.2)
    assert float(re.search(r"Test accuracy: (\S+) on 10000 images", text)[1]) > 0.5

    (plot,) = (each.data["image/png"] for each in outputs if "image/png" in each.get("data", ()))
    picture = Image.open(io.BytesIO(base64.b64decode(plot))).convert("RGB")
    picture.save(tmp_path / "scaling.png")
    is_measured_line = (np.array(picture) == (31, 119, 180)).all(axis=-1)
    assert all(half.sum() > 200 for half in np.array_split(is_measured_line, 2, axis=1))
