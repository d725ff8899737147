"""A new Windows under Wine, whose Vulkan is this machine's. It needs a display, such as `xvfb-run` gives."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

PATIENCE = 1800  # seconds
# Wine 8's C runtime lacks functions that NumPy calls, and its WMI crashes Python's `platform`. The rest open dialogs.
_LIBRARIES = "ucrtbase=native,builtin;wbemprox,mscoree,mshtml,winedbg.exe="
_WITHOUT_COPYFILE2 = "import _winapi; vars(_winapi).pop('CopyFile2', None)"  # it lacks that too


class Windows:
    """Programs are named as Windows names them. They start in `home`, whose name has a space and an accent."""

    def __init__(self, folder):
        self.drive = folder / "drive_c"
        self.home = self.drive / "Zoë's work"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        self.environment = inherited | {"WINEPREFIX": str(folder), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": _LIBRARIES}

    def start(self, *command):
        """Python needs pipes for its standard streams here. What it prints to them is in the ANSI code page."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        place = {"cwd": self.home if self.home.exists() else None, "env": self.environment}
        return subprocess.Popen(["wine", *map(str, command)], encoding="cp1252", errors="replace", **pipes, **place)

    def run(self, *command, status=0):
        """Returns what it printed."""
        with self.start(*command) as process:
            output, _ = process.communicate(timeout=PATIENCE)
        assert process.returncode == status, output
        return output

    def install(self, python, wheel):
        """Installs a wheel with pip in a new virtual environment, and returns the folder of its programs."""
        environment = rf"C:\{python.parent.name}"
        self.run(python, "-c", f"{_WITHOUT_COPYFILE2}; import venv; venv.main()", "--without-pip", environment)
        (self.drive / python.parent.name / "Lib/site-packages/wine.pth").write_text(_WITHOUT_COPYFILE2)
        self.run(rf"{environment}\Scripts\python.exe", "-m", "ensurepip")
        self.run(rf"{environment}\Scripts\python.exe", "-m", "pip", "install", "--quiet", "--no-compile", f"Z:{wheel}")
        return rf"{environment}\Scripts"


@contextmanager
def running_windows(folder, compiler):
    windows = Windows(folder)
    # Wine's own processes stay until the end, and must not hold the pipes of a program that is waited for.
    quietly = {"env": windows.environment, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "check": True}
    subprocess.run(["wineserver", "--persistent"], **quietly)
    try:
        subprocess.run(["wine", "winecfg", "-v", "win10"], **quietly)
        windows.home.mkdir()
        if not (library := windows.drive / "windows/system32/bcryptprimitives.dll").exists():
            subprocess.run([compiler, "-shared", "-o", library, Path(__file__).with_name("process_prng.c")], check=True)
        yield windows
    finally:
        subprocess.run(["wineserver", "--kill"], **quietly)
