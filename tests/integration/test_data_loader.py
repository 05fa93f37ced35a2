"""`as_iterable_dataset` under PyTorch's `DataLoader` and torchdata's `StatefulDataLoader`."""

import copy
import dataclasses
import functools
import io
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import aiopipe as ap
from aiopipe.torch import as_iterable_dataset, collate
from tests.support.helpers import make_async, to_lists

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:'set_vital' is deprecated"),
    pytest.mark.filterwarnings("ignore:.*is multi-threaded, use of fork"),
]

WORKERS = {
    "none": {},
    "fork": {"num_workers": 3, "multiprocessing_context": "fork"},
    "persistent": {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True},
}
FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}  # They start simultaneously.
all_worker_types = pytest.mark.parametrize("options", WORKERS.values(), ids=WORKERS)


def make_batches(seed=0):
    return ap.range(26).shuffle(seed=seed).map(make_async()).batch(4, collate=collate).prefetch(2)


def get_expected_batches(number):
    return to_lists(list(make_batches().iterator(epoch=number)))


def make_loader(dataset, kind=DataLoader, **options):
    return kind(as_iterable_dataset(dataset), batch_size=None, **options)


def read_batches(loader, count=None):
    return to_lists(list(itertools.islice(loader, count)))


def round_trip_with_torch_save(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.fixture
def files(tmp_path):
    for index in range(3):
        lines = (f"{value}\n" for value in range(10 * index, 10 * index + 10))
        (tmp_path / f"{index}.jsonl").write_text("".join(lines))
    return str(tmp_path / "*.jsonl")


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@all_worker_types
def test_each_pass_is_new_epoch_for_any_worker_count(kind, options):
    loader = make_loader(make_batches(), kind, **options)
    assert len(loader) == 7
    assert read_batches(loader) == get_expected_batches(0) != get_expected_batches(1)
    assert read_batches(loader, 1) == get_expected_batches(1)[:1]
    assert read_batches(loader) == get_expected_batches(2)
    loader.dataset.set_epoch(9)
    assert [read_batches(loader), read_batches(loader)] == [
        get_expected_batches(9),
        get_expected_batches(10),
    ]


def test_spawned_workers_share_epochs_and_resume():
    options = {"num_workers": 2, "multiprocessing_context": "spawn"}
    loader = make_loader(make_batches(), StatefulDataLoader, **options)
    loader.dataset.set_epoch(3)
    first = read_batches(loader, 3)
    state = loader.state_dict()
    assert read_batches(DataLoader(loader.dataset, batch_size=None)) == get_expected_batches(4)
    loader = make_loader(make_batches(), StatefulDataLoader, persistent_workers=True, **options)
    loader.load_state_dict(state)
    assert [first + read_batches(loader), read_batches(loader)] == [
        get_expected_batches(3),
        get_expected_batches(4),
    ]


def test_epochs_advance_when_loader_seed_repeats_or_workers_change():
    dataset = as_iterable_dataset(make_batches())
    for number, workers in enumerate([2, 2, 3, 1]):
        torch.manual_seed(0)
        assert read_batches(
            DataLoader(dataset, batch_size=None, num_workers=workers)
        ) == get_expected_batches(number)


def sleep_in_worker(delays, worker):
    time.sleep(delays[worker])


def make_delayed_start(delays):
    return functools.partial(sleep_in_worker, delays)


@pytest.mark.parametrize("start", ["fork", "forkserver"])
def test_concurrent_passes_get_distinct_epochs(start):
    options = {"multiprocessing_context": start, "worker_init_fn": make_delayed_start([0, 0.2])}
    loader = make_loader(make_batches(), num_workers=2, **options)
    first = iter(loader)
    second = iter(loader)
    assert sorted([read_batches(first), read_batches(second)]) == sorted(
        [get_expected_batches(0), get_expected_batches(1)]
    )


def test_passes_with_same_seed_get_distinct_epochs():
    dataset = as_iterable_dataset(make_batches())
    passes = []
    for delays in ([0, 0.6], [0.4, 0.2]):  # The second pass's workers arrive between the first's.
        torch.manual_seed(0)
        passes += [
            iter(DataLoader(dataset, None, worker_init_fn=make_delayed_start(delays), **FORKED))
        ]
    assert sorted(map(read_batches, passes)) == sorted(
        [get_expected_batches(0), get_expected_batches(1)]
    )


def test_late_worker_does_not_take_next_epoch():
    loader = make_loader(make_batches(), worker_init_fn=make_delayed_start([0.2, 0.2]), **FORKED)
    first = iter(loader)
    loader.dataset.set_epoch(5)
    assert [read_batches(first), read_batches(loader)] == [
        get_expected_batches(0),
        get_expected_batches(5),
    ]


class Lazy(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(as_iterable_dataset(ap.range(30).shuffle()))


def test_datasets_created_in_workers_partition_unseeded_data():
    assert sorted(DataLoader(Lazy(), batch_size=None, num_workers=2)) == list(range(30))


def test_chain_dataset_is_rejected_only_with_ambiguous_epoch():
    chain = as_iterable_dataset(ap.range(3)) + as_iterable_dataset(ap.range(3, 9).shuffle(seed=0))
    loader = DataLoader(chain, batch_size=None, num_workers=2)
    assert sorted(loader) == sorted(loader) == list(range(9))
    loader = DataLoader(chain, batch_size=None, **WORKERS["persistent"])
    read_batches(loader, 1)
    with pytest.raises(ValueError, match="concatenate"):
        read_batches(loader)
    loader._iterator._shutdown_workers()


def test_copy_has_independent_epoch_counter():
    original = as_iterable_dataset(make_batches())
    loader = DataLoader(copy.deepcopy(original), batch_size=None, num_workers=2)
    assert [read_batches(loader), read_batches(loader), read_batches(original)] == [
        get_expected_batches(0),
        get_expected_batches(1),
        get_expected_batches(0),
    ]


UNSEEDED = {
    "indexed": lambda _: ap.range(30).shuffle(),
    "files": lambda files: ap.read_jsonl(files).shuffle(8),
    "listed": lambda files: ap.list_files(files).shuffle().interleave(ap.read_jsonl, 2).shuffle(8),
}


@pytest.mark.parametrize("options", list(WORKERS.values())[1:], ids=list(WORKERS)[1:])
@pytest.mark.parametrize("name", UNSEEDED)
def test_workers_partition_unseeded_data_and_calls(name, options, files):
    calls = itertools.count(1)
    dataset = UNSEEDED[name](files).map(lambda x: (x, os.getpid(), next(calls)))
    loader = DataLoader(as_iterable_dataset(dataset), batch_size=4, collate_fn=list, **options)
    passes = [list(itertools.chain.from_iterable(loader)) for _ in range(2)]
    first, second = ([x for x, _, _ in rows] for rows in passes)
    assert sorted(first) == sorted(second) == list(range(30))
    assert first != second
    calls_by_worker = {pid: count for _, pid, count in passes[0]}
    assert (len(calls_by_worker), sum(calls_by_worker.values())) == (options["num_workers"], 30)


@all_worker_types
@pytest.mark.parametrize("position", [0, 3, 7, None])
def test_stateful_loader_resumes_and_continues_to_next_epoch(position, options):
    loader = make_loader(make_batches(), StatefulDataLoader, **options)
    loader.dataset.set_epoch(4)
    seen = read_batches(loader, position)
    state = round_trip_with_torch_save(loader.state_dict())
    loader = make_loader(make_batches(), StatefulDataLoader, **options)
    loader.load_state_dict(state)
    if position is not None:  # A loader that has seen the end starts the next pass.
        seen += read_batches(loader)
    assert [seen, read_batches(loader)] == [get_expected_batches(4), get_expected_batches(5)]


@pytest.mark.parametrize("name", UNSEEDED)
def test_stateful_loader_resumes_unseeded_data(name, files):
    def build():
        return make_loader(UNSEEDED[name](files).batch(4), StatefulDataLoader, num_workers=2)

    iterator = iter(loader := build())
    resumed = build()
    read_batches(iterator, 3)
    resumed.load_state_dict(round_trip_with_torch_save(loader.state_dict()))
    assert read_batches(resumed) == read_batches(iterator) != []


def test_state_with_different_worker_count_is_rejected():
    iterator = iter(as_iterable_dataset(make_batches()))
    with pytest.raises(ap.CheckpointError, match="2 workers, not 1"):
        iterator.load_state_dict({**iterator.state_dict(), "workers": 2})


def test_persistent_workers_keep_cache_and_find_new_files(files, tmp_path):
    calls = itertools.count()
    cached = make_loader(ap.range(6).map(lambda _: next(calls)).cache(), **WORKERS["persistent"])
    assert read_batches(cached) == read_batches(cached) == [0, 0, 1, 1, 2, 2]
    loader = make_loader(ap.read_jsonl(files), **WORKERS["persistent"])
    assert len(read_batches(loader)) == 30
    (tmp_path / "3.jsonl").write_text("30\n")
    assert sorted(read_batches(loader)) == list(range(31))


@pytest.mark.parametrize(
    ("dataset", "reason"),
    [
        (ap.from_iterable(iter([1, 2])), "can be read only once"),
        (ap.range(2).map(abs, executor="process"), "num_workers=0"),
        (pooled := ap.range(2).map(abs, executor=ThreadPoolExecutor()), "num_workers=0"),
        (ap.range(2).flat_map(lambda _: pooled), "num_workers=0"),
    ],
)
def test_pipeline_unsupported_in_workers_is_rejected(dataset, reason):
    iterator = iter(make_loader(dataset, **FORKED))
    for _ in range(2):
        with pytest.raises(ValueError, match=reason):
            next(iterator)
    iterator._shutdown_workers()


def test_executor_is_rejected_before_pickling_for_worker():
    with pytest.raises(ValueError, match="num_workers=0"):
        iter(make_loader(pooled, num_workers=2))


def test_class_copied_to_worker_stays_registered():
    @ap.register
    @dataclasses.dataclass
    class Row:
        x: int

    def build():
        rows = ap.range(20).map(Row).shuffle(4, seed=0).map(lambda row: row.x)
        return make_loader(rows, StatefulDataLoader, num_workers=1)

    iterator = iter(loader := build())
    resumed = build()
    read_batches(iterator, 3)
    resumed.load_state_dict(loader.state_dict())
    assert read_batches(resumed) == read_batches(iterator) != []


def test_invalid_arguments_are_rejected():
    with pytest.raises(TypeError, match="as_iterable_dataset: dataset"):
        as_iterable_dataset([1, 2])
    with pytest.raises(ValueError, match="set_epoch: epoch"):
        as_iterable_dataset(ap.range(1)).set_epoch(-1)


class SelfShardingDataset(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(range(worker.id, 4, worker.num_workers))


@pytest.mark.parametrize(
    "dataset",
    [
        ap.from_iterable(SelfShardingDataset(), resume="replay"),
        ap.from_iterable(SelfShardingDataset, resume="replay"),
        ap.range(1).flat_map(lambda _: SelfShardingDataset()).ignore_errors(),
        ap.from_iterable(
            lambda: (x for x in ap.from_iterable(SelfShardingDataset())), resume="replay"
        ),
    ],
)
def test_self_sharding_source_is_not_sharded_twice(dataset):
    assert list(make_loader(dataset, num_workers=1)) == [0, 1, 2, 3]
    iterator = iter(make_loader(dataset, num_workers=2))
    with pytest.raises(ValueError, match="may split itself"):
        next(iterator)
    iterator._shutdown_workers()


def test_workers_draw_distinct_and_reproducible_numbers_from_a_captured_generator():
    generator = torch.Generator().manual_seed(0)
    dataset = ap.range(8).map(lambda _: torch.randint(1 << 60, (), generator=generator).item())

    def read_two_epochs():
        loader = make_loader(dataset, generator=torch.Generator().manual_seed(1), **FORKED)
        return [*loader, *loader]

    numbers = read_two_epochs()
    assert len(set(numbers)) == 16
    assert read_two_epochs() == numbers


def test_worker_process_of_a_map_reseeds_torch():
    generator = torch.Generator().manual_seed(0)

    def draw_numbers(_):
        samples = [torch.randint(1 << 60, (), generator=source) for source in (generator, None)]
        return *map(int, samples), torch.get_num_threads()

    first, second = ap.range(1).map(draw_numbers, executor="process").repeat(2)
    assert first[0] != second[0] and first[1] != second[1]
    assert first[2] == int(os.environ.get("OMP_NUM_THREADS", 1))
