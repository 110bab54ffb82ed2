"""`./dev demo`: the real nodes in another process, sent photographs over a topic."""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import cv2
import numpy as np

from amr_trt.bench.pictures import photographs
from amr_trt.bench.topics import linked
from amr_trt.core.errors import GpuFault, UserError
from amr_trt.core.image import Bytes
from amr_trt.core.output import check_file, default_file, write_file
from amr_trt.core.results import Detections, Named
from amr_trt.model.load import DEFAULT_MODEL
from amr_trt.ros.probes.typed import image_message, read_detections, serialized
from amr_trt.tasks.boxes.task import draw_boxes

_HEIGHT = 400
_SCORE = 0.7


def demo(model: str, out: Path | None, overwrite: bool, prompts: Sequence[str] = ()) -> None:
    out = out or default_file("demo.jpg", overwrite)
    check_file(out, overwrite)
    pictures = {name: _fitted(picture) for name, picture in photographs().items()}
    messages = {name: serialized(image_message(picture)) for name, picture in pictures.items()}
    drawn = []
    print("Starting the nodes. The first run downloads the model, and on a GPU builds its engine.")
    chosen = {"prompts": prompts} if prompts else {"score": _SCORE}
    # It sends each photograph until that is answered, which a slow CPU must not take for a fault.
    with linked("ours", {"model": model, "frozen_s": 0.0, **chosen}, quiet=False) as link:
        link.ask(next(iter(messages.values())), patience_s=math.inf)
        for name, message in messages.items():
            reply, latency_ms = link.ask(message)
            found = read_detections(reply)
            print(f"\n{name}: {len(found)} on `detections`, {latency_ms:.1f} ms after it was sent")
            for label, score, box in found:
                print(f"  {label:14}{score:.2f}  at {[round(side) for side in box]}")
            drawn.append(_drawn(pictures[name], found))
    write_file(out, cv2.imencode(".jpg", np.hstack(drawn))[1].tobytes(), overwrite)
    print(f"\nThe boxes are drawn in {out}")


def _drawn(picture: Bytes, found: list[Named]) -> Bytes:
    labels = sorted({label for label, _, _ in found})
    detections = Detections.of(
        [box for _, _, box in found],
        [score for _, score, _ in found],
        [labels.index(label) for label, _, _ in found],
    )
    return draw_boxes(picture, detections, labels)


def _fitted(picture: Bytes) -> Bytes:
    width = round(picture.shape[1] * _HEIGHT / picture.shape[0])
    return cast(Bytes, cv2.resize(picture, (width, _HEIGHT), interpolation=cv2.INTER_AREA))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="./dev demo", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--prompts", nargs="+", default=(), help="What owlvit is to look for.")
    parser.add_argument("--out", type=Path, help="Default: demo.jpg.")
    parser.add_argument("--overwrite", action="store_true", help="Replace a picture that is there.")
    try:
        demo(**vars(parser.parse_args()))
    except (UserError, GpuFault, OSError) as error:
        print(f"demo: {error}", file=sys.stderr)
        sys.exit(3 if isinstance(error, GpuFault) else 2)
    except KeyboardInterrupt:
        sys.exit(130)
