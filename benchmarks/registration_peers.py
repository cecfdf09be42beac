"""N4, greedy, Atropos and SyN on one scan, for benchmarks/registration.py.

This runs in an environment of its own, with antspyx and picsl-greedy:

    python registration_peers.py TEMPLATE_DIR T1W LABELS OUTPUT_DIR

The peers get the labels' outline as a brain mask. CPU times exclude imports.
"""

import json
import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path

os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = "1"

import ants
from picsl_greedy import Greedy3D


def main(template_dir: Path, t1w_path: Path, labels_path: Path, output_dir: Path) -> None:
    seconds = {}

    @contextmanager
    def measure_step(name: str):
        start = time.process_time()
        yield
        seconds[name] = time.process_time() - start

    def run_greedy(arguments: str) -> None:
        Greedy3D().execute(f"-d 3 -threads 1 -V 0 {arguments}")

    def write_labels(name: str, transforms: list[str]) -> None:
        warped = ants.apply_transforms(template, labels, transforms, "nearestNeighbor")
        ants.image_write(warped, f"{name}.nii.gz")

    output_dir.mkdir(parents=True, exist_ok=True)
    os.chdir(output_dir)
    template = ants.image_read(str(template_dir / "T1w.nii"))
    ants.image_write(template, "template.nii")
    labels = ants.image_read(str(labels_path))
    ants.image_write(labels, "labels.nii")
    mask = ants.threshold_image(labels, 1)

    with measure_step("N4"):
        brain = ants.n4_bias_field_correction(ants.image_read(str(t1w_path)), mask) * mask
        ants.image_write(brain, "brain.nii")
    with measure_step("greedy"):
        images = "-i template.nii brain.nii -m NCC 2x2x2 -n 100x50x10"
        run_greedy(f"{images} -a -ia-image-centers -search 100 10 20 -o affine.mat")
        run_greedy(f"{images} -it affine.mat -o warp.nii -oinv inverse.nii")
    with measure_step("Atropos"):
        names = ("CSF", "GM", "WM")
        pairs = " ".join(f"-rm {template_dir / name}.nii {name}.nii" for name in names)
        run_greedy(f"-rf brain.nii {pairs} -r affine.mat,-1 inverse.nii")
        priors = [ants.image_read(f"{name}.nii") for name in names]
        result = ants.atropos(brain, mask, priors, "[0.1,1x1x1]", "[5,0]", priorweight=0.25)
        ants.image_write(result["segmentation"], "Atropos.nii.gz")
    run_greedy("-rf template.nii -ri NN -rm labels.nii greedy.nii.gz -r warp.nii affine.mat")
    with measure_step("SyN"):
        transforms = ants.registration(template, brain, "SyN", outprefix="SyN")["fwdtransforms"]
    write_labels("SyN", transforms)
    Path("seconds.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    main(*(Path(argument).absolute() for argument in sys.argv[1:]))
