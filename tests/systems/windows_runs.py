"""What must happen inside Windows for `check_windows.py`: `python windows_runs.py FUNCTION ARGUMENT...`."""

import _thread
import json
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

import gpulab as gl
from gpulab.cli import main
from gpulab.runs import record


def _await_a_record(folder):
    while not (Path(folder, record.FILE).exists() and gl.open_run(folder).metrics):
        time.sleep(0.1)


def interrupt(presses, folder, *command):
    """Runs a `gpulab` command, and presses Ctrl-C once the run in `folder` has recorded something."""

    def press():
        _await_a_record(folder)
        for _ in range(int(presses)):
            _thread.interrupt_main()
            time.sleep(1)

    threading.Thread(target=press, daemon=True).start()
    sys.exit(main(command))


def abandon(folder, *command):
    """Kills a `gpulab` command, as the task manager does, and waits for its run to end."""
    with subprocess.Popen([Path(sys.executable).with_name("gpulab.exe"), *command]) as process:
        _await_a_record(folder)
        process.kill()
    while gl.open_run(folder).status == "running":
        time.sleep(0.1)


def replace_while_reading():
    """Each side holds the file open at moments when the other needs it."""
    path, versions = Path("contended", record.FILE), 200

    def write(n):
        record.write_json(path, {"format": "gpulab run", "version": record.VERSION, "n": n})

    write(0)
    with path.open("rb"):
        (writer := threading.Thread(target=lambda: [write(n + 1) for n in range(versions)])).start()
        time.sleep(0.2)
    while writer.is_alive():
        record.read(path.parent)
        time.sleep(0.001)
    assert record.read(path.parent)["n"] == versions


def lab():
    """Prints the names that `gpulab lab` serves."""
    options = ["--no-browser", "--ip=127.0.0.1", "--port=0", "--LabApp.extension_manager=readonly"]
    command = [Path(sys.executable).with_name("gpulab.exe"), "lab", "--", *options]
    from jupyter_server.serverapp import list_running_servers

    with subprocess.Popen(command) as process:
        while not (servers := list(list_running_servers())):
            assert process.poll() is None
            time.sleep(0.2)
        url, token = servers[0]["url"], servers[0]["token"]
        with urllib.request.urlopen(f"{url}api/contents?token={token}") as reply:
            print(sorted(entry["name"] for entry in json.load(reply)["content"]))
        urllib.request.urlopen(f"{url}api/shutdown?token={token}", b"").close()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
