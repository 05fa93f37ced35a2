"""The map-style datasets of bench_parallel.py. Workers import this module, so it is kept light."""

import functools
import io
import os
import random
import string

import numpy as np

IMAGE_SHAPE = (3, 224, 224)
TOKEN_COUNT = 512


class Rows:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length


class FloatImages(Rows):
    """Almost no work for each row, so the transport dominates."""

    def __getitem__(self, index):
        return np.full(IMAGE_SHAPE, index % 256, np.float32)


class TokenizedTexts(Rows):
    """Documents of 600 words, and a BPE tokenizer that is trained on them."""

    def __init__(self, length, directory):
        from tokenizers import Tokenizer, models, pre_tokenizers, trainers

        super().__init__(length)
        rng = random.Random(0)
        words = [
            "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 10)))
            for _ in range(20_000)
        ]
        self.texts = [" ".join(rng.choices(words, k=600)) for _ in range(200)]
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
        trainer = trainers.BpeTrainer(vocab_size=4000, show_progress=False)
        tokenizer.train_from_iterator(self.texts, trainer)
        self.tokenizer_path = os.path.join(directory, "tokenizer.json")
        tokenizer.save(self.tokenizer_path)

    def __getitem__(self, index):
        text = self.texts[index % len(self.texts)]
        # Unlike `encode`, this releases the GIL, which SPDL's threads need.
        (encoding,) = load_tokenizer(self.tokenizer_path).encode_batch_fast([text])
        return np.array(encoding.ids[:TOKEN_COUNT])


@functools.cache
def load_tokenizer(path):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(path)


class DecodedImages(Rows):
    """JPEG files of 500 by 375 pixels, decoded and resized."""

    def __init__(self, length):
        from PIL import Image

        super().__init__(length)
        rng = np.random.default_rng(0)
        self.files = []
        for _ in range(16):
            file = io.BytesIO()
            noise = Image.fromarray(rng.integers(0, 256, (75, 100, 3), np.uint8))
            noise.resize((500, 375)).save(file, "JPEG", quality=90)
            self.files.append(file.getvalue())

    def __getitem__(self, index):
        from PIL import Image

        image = Image.open(io.BytesIO(self.files[index % len(self.files)]))
        return np.array(image.resize(IMAGE_SHAPE[1:], Image.Resampling.BILINEAR))
