"""Two gloo ranks on loopback, with `torch.distributed.checkpoint`."""

import multiprocessing
import sys

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import aiopipe as ap

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it names the loopback interface")


def save_and_load(rank, directory):
    dist.init_process_group("gloo", (directory / "store").as_uri(), rank=rank, world_size=2)
    # The same pipeline on both, so that the other rank's state would be taken without a word.
    ds = ap.range(40).shuffle(8).prefetch(2)
    with ds.iterator() as saved, ds.iterator() as loaded:
        for _ in range(3 + 10 * rank):
            next(saved)
        saved.user_state["rank"] = rank
        next(shard := ap.range(6).shard(2, rank).iterator())
        dcp.save({"data": saved, "shard": shard}, checkpoint_id=directory / "saved")
        dcp.load({"data": loaded}, checkpoint_id=directory / "saved")
        rest = list(loaded)
        assert (len(rest), rest, loaded.user_state) == (37 - 10 * rank, list(saved), {"rank": rank})
    dist.destroy_process_group()


def test_each_rank_gets_its_own_state_back_or_one_rank_takes_over(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    process = multiprocessing.get_context("spawn").Process
    ranks = [process(target=save_and_load, args=(rank, tmp_path), daemon=True) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(50)
    assert [rank.exitcode for rank in ranks] == [0, 0]

    state = {f"aiopipe_rank_{rank}": b"" for rank in range(2)}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load({"shard": state}, checkpoint_id=tmp_path / "saved")
    with ap.range(6).shard(1, 0).iterator() as alone:
        alone.load_state_dict(state)
        assert list(alone) == [2, 3, 4, 5]
