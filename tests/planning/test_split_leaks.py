"""Validation of pipelines whose splits or shards could overlap."""

import pytest

import aiopipe as ap


def make_streamed(dataset):
    return dataset.filter(lambda x: True)


@pytest.mark.parametrize(
    "apply_partition",
    [
        lambda dataset: dataset.shard(2, 0),
        lambda dataset: dataset.skip(1),
        lambda dataset: dataset.split([1], seed=0),
    ],
    ids=["shard", "skip", "split"],
)
@pytest.mark.parametrize(
    "random",
    [
        lambda seed: ap.range(9).shuffle(seed=seed),
        lambda seed: ap.range(9).shuffle(3, seed=seed).map(abs),
        lambda seed: ap.range(9).random_map(lambda x, rng: rng.random(), seed=seed),
        lambda seed: ap.mix([ap.range(3), ap.range(4)], seed=seed).batch(2),
    ],
    ids=["full", "buffer", "random_map", "mix"],
)
def test_partition_after_randomness_requires_a_seed(apply_partition, random):
    assert apply_partition(random(0))
    with pytest.raises(ValueError, match=r"has no seed.*could overlap"):
        apply_partition(random(None))


@pytest.mark.parametrize(
    "dataset", [ap.merge(ap.range(2), ap.range(3)), ap.range(5).map(abs, ordered=False)], ids=repr
)
def test_partition_rejects_arrival_order(dataset):
    with pytest.raises(ValueError, match=r"as they arrive.*put shard.* before it"):
        dataset.batch(2).shard(2, 0)
    with pytest.raises(ValueError, match=r"put split.* before it"):
        dataset.split([0.5, 0.5], seed=0)


@pytest.mark.parametrize("buffer_size", [None, 20])
@pytest.mark.parametrize(
    "hold_out",
    [
        lambda dataset: dataset.take(5),
        lambda dataset: dataset.skip(5),
        lambda dataset: dataset.split([0.5, 0.5], seed=0)[0],
    ],
    ids=["take", "skip", "split"],
)
def test_holdout_after_shuffle_requires_reshuffle_in_second_epoch(buffer_size, hold_out):
    def build_dataset(reshuffle):
        return hold_out(ap.range(20).shuffle(buffer_size, seed=0, reshuffle=reshuffle))

    assert (
        list(build_dataset(None))
        == list(build_dataset(False).iterator(epoch=1))
        == list(build_dataset(True))
    )
    assert set(build_dataset(True).iterator(epoch=1)) != set(build_dataset(True))
    for second_epoch in (
        lambda dataset: dataset.batch(2).repeat(2),
        lambda dataset: dataset.iterator(epoch=1),
    ):
        with pytest.raises(ValueError, match=r"would leak into training.*reshuffle=False"):
            second_epoch(build_dataset(None))


def create_shuffled():
    return ap.range(40).shuffle(seed=0)


def create_halves():
    return ap.range(20), ap.range(20, 40)


def create_inner_shuffle(**options):
    return ap.range(2).flat_map(lambda half: create_halves()[half].shuffle(9, **options))


def create_randomly_filtered():
    return ap.range(40).random_map(lambda x, rng: x * rng.integers(2), seed=0).filter(bool)


@pytest.mark.parametrize("hold_out", [ap.Dataset.take, ap.Dataset.skip])
def test_holdout_validation_detects_shuffle_before_map(hold_out):
    with pytest.raises(ValueError, match="would leak into training"):
        hold_out(create_shuffled().map(abs).prefetch(2), 5).repeat(2)


@pytest.mark.parametrize(
    "build_dataset",
    [
        lambda: create_shuffled().batch(2),
        lambda: ap.mix(create_halves(), seed=0),
        create_randomly_filtered,
    ],
    ids=["batch", "mix", "filter"],
)
def test_second_epoch_accepts_take_and_rejects_skip(build_dataset):
    dataset = build_dataset()
    with pytest.raises(ValueError, match="would leak into training"):
        dataset.skip(5).iterator(epoch=1)
    assert len(list(dataset.take(5).repeat(2))) == 10


def test_skip_rejects_arrival_order_and_take_accepts_it():
    dataset = ap.merge(*create_halves())
    with pytest.raises(ValueError, match=r"put skip\(5\) before it"):
        dataset.skip(5)
    assert len(list(dataset.take(5))) == 5


@pytest.mark.parametrize(
    "dataset", [create_randomly_filtered(), create_inner_shuffle(seed=0)], ids=repr
)
def test_split_rejects_indices_that_change_by_epoch(dataset):
    train, validation = dataset.split([0.5, 0.5], seed=0)
    assert sorted([*train, *validation]) == sorted(dataset)
    with pytest.raises(ValueError, match="would leak into training"):
        list(train.ignore_errors().iterator(epoch=1))


@pytest.mark.parametrize(
    "dataset",
    [
        create_shuffled().cache(),
        create_inner_shuffle(seed=0, reshuffle=False),
        make_streamed(ap.range(40)).random_map(lambda x, rng: x, seed=0).skip(1),
    ],
    ids=repr,
)
def test_split_accepts_indices_that_are_constant_across_epochs(dataset):
    train, _ = dataset.split([0.5, 0.5], seed=0)
    assert list(train.repeat(2)) == list(train) * 2


def test_split_rejects_repeated_rows():
    with pytest.raises(ValueError, match="put repeat after it"):
        ap.range(9).repeat(2).map(abs).split([0.5, 0.5], seed=0)
    labelled = ap.zip(ap.range(8), ap.from_iterable(["cat"]).repeat())
    assert list(map(len, labelled.split([0.5, 0.5], seed=0))) == [4, 4]


def test_shard_requires_a_seed_in_inner_datasets():
    assert len(list(create_inner_shuffle(seed=0).shard(2, 0))) == 20
    with (
        create_inner_shuffle().ignore_errors(deterministic=True).shard(2, 0).iterator() as iterator
    ):
        for _ in range(3):
            with pytest.raises(ValueError, match=r"shard.* after shuffle\(9\), which has no"):
                next(iterator)


def test_zip_rejects_two_orders_of_one_dataset():
    dataset = create_shuffled()
    assert all(x == y for x, y in ap.zip(dataset, dataset.map(abs)))
    assert len(list(ap.zip(ap.range(9).shuffle(), ap.range(9).shuffle()))) == 9
    for dataset in (ap.range(9).shuffle(), ap.mix(create_halves()), ap.merge(*create_halves())):
        with pytest.raises(ValueError, match="would not belong together"):
            ap.zip(dataset, dataset.map(abs))


def test_split_of_mix_is_rejected_in_second_epoch():
    train, _ = ap.mix([ap.range(9), ap.range(9, 20)], seed=0).split([0.5, 0.5], seed=0)
    with pytest.raises(ValueError, match="split each dataset"):
        train.repeat(2)
