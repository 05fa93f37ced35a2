"""A ResNet-50 step's wait for data on a GPU: python benchmarks/bench_device.py [CASE ...]

Workers decode and crop JPEG images. The wait is the time between the end of one step and the start
of the next on the GPU's own timeline, so it includes any copy that the step has to wait for.
"""

import io
import itertools
import os
import sys
import time

import numpy as np
from harness import select_cases
from PIL import Image

import aiopipe as ap

BATCH_SIZE = 128
CROP_SIZE = 224
WARMUP_STEP_COUNT = 30  # More than the batches that the workers buffer during the first step.
STEP_COUNT = 130
WORKER_COUNT = max(1, min(14, len(os.sched_getaffinity(0)) - 2))


class JpegImages:
    """A map-style dataset of 500 x 375 JPEG images, about the size of ImageNet's."""

    def __init__(self, length):
        self.length = length
        generator = np.random.default_rng(0)
        self.files = []
        for _ in range(32):
            pixels = generator.integers(0, 256, (94, 125, 3), np.uint8)
            file = io.BytesIO()
            Image.fromarray(pixels).resize((500, 375)).save(file, "JPEG", quality=90)
            self.files.append(file.getvalue())

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        index = int(index)
        image = Image.open(io.BytesIO(self.files[index % len(self.files)]))
        left = index % 100
        box = (left, 0, left + 375, 375)
        crop = image.resize((CROP_SIZE, CROP_SIZE), Image.Resampling.BILINEAR, box)
        return np.array(crop), index % 1000


def make_batches(images, worker_count=WORKER_COUNT):
    return ap.range(len(images)).map(images.__getitem__).batch(BATCH_SIZE).parallel(worker_count)


def make_resnet50():
    from torch import nn

    def make_convolution(in_channels, out_channels, kernel_size, stride=1):
        padding = kernel_size // 2
        convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))

    class Bottleneck(nn.Module):
        def __init__(self, in_channels, width, stride):
            super().__init__()
            self.residual = nn.Sequential(
                make_convolution(in_channels, width, 1),
                nn.ReLU(inplace=True),
                make_convolution(width, width, 3, stride),
                nn.ReLU(inplace=True),
                make_convolution(width, 4 * width, 1),
            )
            self.shortcut = nn.Identity()
            if in_channels != 4 * width:
                self.shortcut = make_convolution(in_channels, 4 * width, 1, stride)

        def forward(self, features):
            return (self.residual(features) + self.shortcut(features)).relu_()

    layers = [make_convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for width, block_count, stride in [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)]:
        for index in range(block_count):
            layers.append(Bottleneck(channels, width, 1 if index else stride))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def bench_check():
    """Compare values and a restored stream with the source. It uses the CPU if there is no GPU."""
    import torch

    from aiopipe.torch import prefetch_to_device

    device = "cuda" if torch.cuda.is_available() else "cpu"
    images = JpegImages(8 * BATCH_SIZE)
    dataset = prefetch_to_device(make_batches(images, worker_count=2), device)
    with dataset.iterator() as iterator:
        batches = list(itertools.islice(iterator, 3))
        time.sleep(0.5)  # Lets the buffer fill.
        checkpoint = iterator.checkpoint()
    batches += dataset.iterator(checkpoint)
    assert {tensor.device.type for batch in batches for tensor in batch} == {device}
    actual = torch.cat([pixels for pixels, _ in batches]).cpu().numpy()
    assert np.array_equal(actual, [images[index][0] for index in range(len(images))])
    print(f"{len(batches)} batches on {device} equal their source, across a restore", flush=True)


def bench_resnet():
    import torch

    from aiopipe.torch import prefetch_to_device

    if not torch.cuda.is_available():
        print("resnet: skipped, because there is no CUDA device", file=sys.stderr)
        return
    model = make_resnet50().to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def run_step(pixels, labels):
        with torch.autocast("cuda", torch.bfloat16):
            logits = model(pixels.permute(0, 3, 1, 2) / 255)
            loss = torch.nn.functional.cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def measure_epoch(batches):
        """Return the mean milliseconds per step and per wait, and the sum of each batch."""
        starts = []
        ends = []
        sums = []
        for pixels, labels in batches:
            starts.append(torch.cuda.Event(enable_timing=True))
            starts[-1].record()
            run_step(pixels, labels)
            sums.append(pixels.sum() + labels.sum())
            ends.append(torch.cuda.Event(enable_timing=True))
            ends[-1].record()
        torch.cuda.synchronize()
        gaps = [end.elapsed_time(start) for end, start in zip(ends, starts[1:], strict=False)]
        total = ends[WARMUP_STEP_COUNT].elapsed_time(ends[-1])
        gaps = gaps[WARMUP_STEP_COUNT:]
        return total / len(gaps), sum(gaps) / len(gaps), torch.stack(sums).tolist()

    images = JpegImages(STEP_COUNT * BATCH_SIZE)
    dataset = prefetch_to_device(make_batches(images), "cuda")
    loader = torch.utils.data.DataLoader(
        images,
        BATCH_SIZE,
        num_workers=WORKER_COUNT,
        pin_memory=True,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    implementations = {
        "aiopipe": lambda: dataset,
        "DataLoader, pinned": lambda: (
            [tensor.to("cuda", non_blocking=True) for tensor in batch] for batch in loader
        ),
    }
    print(f"\nResNet-50 on {torch.cuda.get_device_name()}, {WORKER_COUNT} workers")
    print(f"Means over an epoch of batches of {BATCH_SIZE}, after {WARMUP_STEP_COUNT} steps")
    with dataset.iterator() as iterator:
        step_ms, wait_ms, _ = measure_epoch([next(iterator)] * 2 * WARMUP_STEP_COUNT)
    print(f"  {'one batch, on the GPU':<32}{step_ms:8.2f} ms per step{wait_ms:8.2f} ms waiting")
    expected_sums = None
    for epoch in range(2):
        for name, get_batches in implementations.items():
            step_ms, wait_ms, sums = measure_epoch(get_batches())
            expected_sums = expected_sums or sums
            assert sums == expected_sums, f"{name} yields other batches"
            label = f"{name}, epoch {epoch}"
            print(f"  {label:<32}{step_ms:8.2f} ms per step{wait_ms:8.2f} ms waiting", flush=True)


if __name__ == "__main__":
    for case in select_cases(bench_check, bench_resnet):
        case()
