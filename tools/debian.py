"""Packages and sources of any Debian release, fetched with apt into a folder, without root.

python -m tools.debian FOLDER RELEASE SOURCE...    unpacks each source into FOLDER/SOURCE
"""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


class Archive:
    """The packages of one release and the sources of another, from the mirror that this machine uses."""

    def __init__(self, folder: Path, packages: str | None = None, sources: str | None = None) -> None:
        self.folder = folder.resolve()
        for part in ("lists", "cache/archives"):
            (self.folder / part / "partial").mkdir(parents=True, exist_ok=True)
        (self.folder / "status").touch()
        mirror = f"[signed-by={_KEYRING}] {_mirror()}"
        lines = [f"{kind} {mirror} {name} main\n" for kind, name in [("deb", packages), ("deb-src", sources)] if name]
        (self.folder / "sources.list").write_text("".join(lines), encoding="utf-8")
        self._apt("update")

    def unpack(self, *packages: str, dependencies: bool = True) -> Path:
        """Returns the folder that stands for `/`."""
        archives, root = self.folder / "cache/archives", self.folder / "unpacked"
        if dependencies:
            self._apt("install", "--yes", "--download-only", "--no-install-recommends", *packages)
        else:
            self._apt("download", *packages, cwd=archives)
        for package in sorted(archives.glob("*.deb")):
            subprocess.run(["dpkg", "--extract", package, root], check=True)
            package.unlink()
        return root

    def source(self, name: str) -> Path:
        """Returns the folder of a source as its makers released it, without Debian's patches."""
        target = self.folder / name
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir()
        with tempfile.TemporaryDirectory(dir=self.folder) as downloads:
            self._apt("source", "--download-only", name, cwd=Path(downloads))
            (archive,) = Path(downloads).glob("*.orig.tar.*[!c]")  # not its signature, .asc
            subprocess.run(["tar", "-xf", archive, "-C", target, "--strip-components=1"], check=True)
        return target

    def _apt(self, *arguments: str, cwd: Path | None = None) -> None:
        settings = {
            "Dir::Etc::sourcelist": self.folder / "sources.list",
            "Dir::Etc::sourceparts": "-",
            "Dir::State::lists": self.folder / "lists",
            "Dir::State::status": self.folder / "status",
            "Dir::Cache": self.folder / "cache",
            "APT::Sandbox::User": "root",
            "APT::Update::Error-Mode": "any",
        }
        options = [f"-o{name}={value}" for name, value in settings.items()]
        subprocess.run(["apt-get", "-qq", *options, *arguments], cwd=cwd, check=True)


def _mirror() -> str:
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    mirrors = subprocess.check_output(query, text=True).split() if shutil.which("apt-get") else []
    if not mirrors:
        sys.exit("This needs Debian, after an `apt-get update`. A container of it will do.")
    return mirrors[0]


if __name__ == "__main__":
    folder, release, *names = sys.argv[1:]
    archive = Archive(Path(folder), sources=release)
    for name in names:
        archive.source(name)
