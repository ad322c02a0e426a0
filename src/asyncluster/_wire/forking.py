"""What a worker and its fork server say to each other, over a Unix socket."""

import struct

SETTINGS_VARIABLE = "ASYNCLUSTER_FORK_SERVER"  # JSON: tags, preload, import_paths, scratch

# To the fork server: a new job's tag, with two descriptors: its control socket and its handover.
REQUEST = struct.Struct("<Q")

# From it: a job's tag and return code, once it has ended. The first says that preloading is done.
REPORT = struct.Struct("<Qi")

# Read by numerical libraries when they load.
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)

CALLER, MEMBER = b".", b"g"  # sent with a socket that is handed over to a job: whose it is
GPU_VARIABLES = "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"  # on ROCm, the first overrides the second
