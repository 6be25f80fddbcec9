import pytest
from scale import RATIO, STEP_SECONDS, simulate


@pytest.mark.slow
def test_256_simulated_actors_keep_the_ratio_and_fill_16_shards_evenly():
    found = simulate(actors=256, shards=16, max_lag=2_560, seconds=2)
    assert 0 <= found["backlog"][0] <= found["backlog"][1] <= 2_560
    assert found["steps"] > 0.8 * 256 / STEP_SECONDS, "on the virtual clock"
    assert found["updates"] > 0.8 * RATIO * found["steps"]
    assert found["unevenness"] < 0.1
    assert found["actor", "store", "calls"] + found["actor", "shards", "calls"] < 256 * 12, "never a call for each step"
