import pytest
from support import run_script


@pytest.mark.timeout(240)
def test_a_file_over_4_gib_is_added_and_exported_in_bounded_memory(tmp_path):
    """The file is mostly a hole, so that the test costs no disk. Its last tensor lies past 4 GiB."""
    source = """
        import json, os, re, subprocess, sys, numpy
        sys.modules["torch"] = None
        from asyncluster import sync

        def peak():
            return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10

        hole, last = (4 << 30) + 8, numpy.random.default_rng(0).random(300_000)
        header = json.dumps({
            "hole": {"dtype": "U8", "shape": [hole], "data_offsets": [0, hole]},
            "last": {"dtype": "F64", "shape": last.shape, "data_offsets": [hole, hole + last.nbytes]},
        }).encode()
        with open("large", "wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.seek(hole, os.SEEK_CUR)
            file.write(last)
        store = sync.SHA1Store("store")
        before = peak()
        sha1 = store.add("large")
        assert store.stat(sha1).size == os.path.getsize("large")
        assert (store.get(sha1, keys=["last"])["last"] == last).all()
        os.mkfifo("pipe")
        with subprocess.Popen(["cmp", "pipe", "large"]) as comparing:
            store.export(sha1, "pipe")
        print(comparing.returncode, peak() - before)
    """
    status, growth = map(int, run_script(tmp_path, source, timeout=230).split())
    assert status == 0
    assert growth < 256e6
