from jupyter_client.manager import start_new_async_kernel


async def test_output_appears_under_the_cell_that_is_running(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_PLATFORM_DIRS", "1")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager, kernel = await start_new_async_kernel(kernel_name="python3", cwd=str(tmp_path))
    cells = [
        "import asyncluster\nawait asyncluster.connect()",
        "@asyncluster.remote_class\nclass Talker:\n    def say(self): print('hello')\ntalker = await Talker()",
        "await talker.say()\nawait asyncluster.disconnect()",
    ]
    try:
        for source in cells:
            shown = []  # the hook gets only the messages that belong to this cell
            await kernel.execute_interactive(source, timeout=30, output_hook=shown.append)
        text = "".join(message["content"].get("text", "") for message in shown)
        assert text.startswith("(Talker ") and text.endswith(") hello\n")
    finally:
        kernel.stop_channels()
        await manager.shutdown_kernel()
        manager.context.destroy(linger=0)
