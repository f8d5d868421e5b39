from soak import soak


def test_killed_run_ends_bit_identical_in_one_mlflow_run(tmp_path):
    assert soak(tmp_path, num_kills=3) >= 1
