"""Tiny packages, for tests that install something without an index."""

import zipfile


def make_wheel(folder, name, version, *, requires=(), module=None):
    """Its module has ``VERSION``, and its command, of the same name, prints that."""
    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    files = {
        f"{module or name}/__init__.py": f"VERSION = {version!r}\ndef main(): print(VERSION)\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {module or name}:main\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for member, text in files.items():
            wheel.writestr(member, text)
    return path


def install(folder, name, version, **options):
    """Return a folder for ``$PYTHONPATH`` that has the package."""
    with zipfile.ZipFile(make_wheel(folder, name, version, **options)) as wheel:
        wheel.extractall(site := folder / version / "site-packages")
    return str(site)
