"""DTensors, on four ranks that really exchange their shards."""

import os
import subprocess
import sys

import dtensor_worker


def test_four_ranks_give_the_unsharded_results(tmp_path):
    command = [sys.executable, dtensor_worker.__file__, tmp_path / "store"]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run(command, env=os.environ | variables, check=True, timeout=300)
