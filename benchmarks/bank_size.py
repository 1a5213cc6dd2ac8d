"""Time a photo to a GLB in a warm process, with a model's bank as it is, and repeated to a larger size."""

import argparse
import statistics
import time
from pathlib import Path

import cpg3d
from cpg3d.inference.file_names import list_images


def measure_photo_seconds(model: cpg3d.Reconstructor, photos: list[Path], shape: str) -> float:
    """Return the median time. The first photo is also the warm-up, which builds the fitted shape's index."""
    durations = []
    for photo in [photos[0], *photos]:
        start = time.perf_counter()
        model.reconstruct(photo, shape=shape, match=False).encode_file("glb")
        durations.append(time.perf_counter() - start)
    return statistics.median(durations[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("shape_count", type=int)
    arguments = parser.parse_args()
    photos = list(list_images(arguments.photos))
    model = cpg3d.load(arguments.run)
    retriever = model.predictor.retriever
    bank = retriever.bank
    for shape_count in (len(bank.items), arguments.shape_count):
        retriever.set_bank(bank.select_items([index % len(bank.items) for index in range(shape_count)]))
        for shape in ("network", "fitted"):
            print(f"{shape_count} shapes, {shape}: {measure_photo_seconds(model, photos, shape):.3f} s")


if __name__ == "__main__":
    main()
