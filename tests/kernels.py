"""A Jupyter kernel, as a notebook would have it."""

import contextlib
import os

from jupyter_client.manager import AsyncKernelManager
from support import free_port


@contextlib.asynccontextmanager
async def notebook_kernel(folder):
    """Yield its manager and a client."""
    # The ports that Jupyter would pick are anybody's until the kernel has started.
    ports = {f"{name}_port": free_port() for name in ("shell", "iopub", "stdin", "hb", "control")}
    manager = AsyncKernelManager(kernel_name="python3", cache_ports=False, **ports)
    environment = {**os.environ, "JUPYTER_PLATFORM_DIRS": "1", "IPYTHONDIR": str(folder)}
    await manager.start_kernel(cwd=str(folder), env=environment)
    kernel = manager.client()
    try:
        kernel.start_channels()
        await kernel.wait_for_ready(timeout=50)
        yield manager, kernel
    finally:
        kernel.stop_channels()
        await manager.shutdown_kernel()
        manager.context.destroy(linger=0)
