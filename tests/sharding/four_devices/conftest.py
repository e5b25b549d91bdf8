import os

# JAX counts its devices once, so `test_four_devices.py` runs these files in other processes.
collect_ignore_glob = [] if os.environ.get("JAX_NUM_CPU_DEVICES") == "4" else ["test_*.py"]
