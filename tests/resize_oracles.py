"""Resize images with the real OpenCV, torchvision and Ultralytics: `python resize_oracles.py FOLDER`.

It runs in a process of its own, so that no other test sees these libraries.
"""

import json
import sys
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image


def main(folder):
    # PyPI's torchvision is built for CUDA. Beside a CPU torch its compiled operators do not load, and its import
    # stops at their names. The transforms use none of them.
    for name in ("nms", "qnms"):
        torch.library.define(
            f"torchvision::{name}", "(Tensor dets, Tensor scores, float threshold) -> Tensor"
        )
    from torchvision import transforms
    from ultralytics.data.augment import LetterBox

    for number, (file, (height, width), shorter) in enumerate(
        json.loads((folder / "cases.json").read_text())
    ):
        bgr, image = cv2.imread(str(folder / file)), Image.open(folder / file)
        crop = transforms.Compose([transforms.Resize(shorter), transforms.CenterCrop((height, width))])
        stretched = cv2.resize(bgr, (width, height))
        np.savez(
            folder / f"{number}.npz",
            opencv=stretched[..., ::-1],
            torchvision=np.asarray(crop(image)),
            ultralytics=LetterBox((height, width), auto=False)(image=bgr)[..., ::-1],
            caffe=cv2.dnn.blobFromImage(bgr, 1.0, (width, height), (103.939, 116.779, 123.68)),
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
