"""A container: the SDK's own entrypoint, in a copy of its image with only the uploaded files."""

import asyncio
import contextlib
import functools
import os
import shutil
import signal
import subprocess
import threading
import time

import psutil
from modal_proto import api_pb2 as pb

from tests.support.forking import Parent
from tests.support.tools import find_python

from . import rpc
from .images import BASE_ENV, cached, client_folder, copy_tree, relocate

CRASH_BACKOFF = 2
_SDK = ("modal._container_entrypoint", "modal._runtime.asgi")
_OF_EVERY_CONTAINER = {"PYTHONUNBUFFERED": "1", "MODAL_IS_REMOTE": "1"}
# prctl(PR_SET_PDEATHSIG, SIGKILL): no container outlives a test run that was killed.
# As under gVisor, a container sees more cores than it has.
_BOOT = """
import ctypes, os, runpy, signal
os.sched_getaffinity = lambda pid: set(range(64))
ctypes.CDLL(None).prctl(1, 9)
signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_module("modal._container_entrypoint", run_name="__main__", alter_sys=True)
"""
# What an interpreter would have found, had it started in the container.
_MOVE_IN = """
import gc, os, sys
gc.set_threshold(100_000)
root = os.path.dirname(os.getcwd())
image = sys.prefix.removesuffix("/usr/local")
sys.path[:] = ["", os.getcwd(), *(each.replace(image, root) for each in sys.path)]
for name in ("executable", "prefix", "exec_prefix"):
    setattr(sys, name, getattr(sys, name).replace(image, root))
del sys.modules["modal._container_entrypoint"]
"""
# Otherwise both sides work through each call's headers bit by bit, in Python.
_NO_HUFFMAN_CODE = """
import functools, hpack
hpack.Encoder.encode = functools.partialmethod(hpack.Encoder.encode, huffman=False)
"""
_parents, _starting = {}, threading.Lock()


def _parent_for(image, env):
    """One for all images with the same packages, which the SDK prefers to its own. None if it won't do."""
    outside = {"HOME": "/nonexistent", "PYTHONPATH": str(client_folder(image.python))}
    packages = frozenset(each.name for each in image.root.glob("usr/local/lib/*/site-packages/*"))
    with _starting:
        if (key := (image.python, packages)) not in _parents:
            python = image.root / "usr/local/bin/python"
            _parents[key] = Parent(python, _SDK, BASE_ENV | _OF_EVERY_CONTAINER | outside)
    return _parents[key] if _parents[key].suits(env | outside) else None


class Container:
    def __init__(self, pool):
        self.pool, self.cloud, self.definition = pool, pool.cloud, pool.definition
        self.id = self.cloud.new_id("ta")
        self.root = self.cloud.folder / self.id
        self.running = set()
        self.cancellations = asyncio.Queue()
        self.retired = asyncio.Event()
        self.ready_at = None
        self.used_at = time.monotonic()
        self._process = None
        self._signalled = False
        self._life = self.cloud.background(self._live())
        self.cloud.counts["containers"] += 1

    async def send(self, number):
        """Signal the container, and wait until it is gone."""
        self._signalled = True
        if self._process and number == signal.SIGKILL:
            self._kill_all()
        elif self._process:
            with contextlib.suppress(ProcessLookupError):
                self._process.send_signal(number)
        await asyncio.wait([self._life])

    async def _live(self):
        server, url = await rpc.serve_api(self.cloud, container=self)
        try:
            await self._run(url)
        except Exception as error:
            self._log(f"Runner failed with exception: {error}\n")
        finally:
            server.close()
            if not self.ready_at and not self._signalled:
                self.pool.not_before = time.monotonic() + CRASH_BACKOFF
            self.pool.containers.remove(self)
            for call in list(self.running):
                call.interrupt()
            await asyncio.to_thread(shutil.rmtree, self.root, ignore_errors=True)

    async def _run(self, url):
        image = self.cloud.images.by_id[self.definition.image_id]
        env = self._environment(image, url)
        if self.pool.broken:
            env["PYTHONHOME"] = "/nowhere"
        env["PYTHONPATH"] += os.pathsep + str(await asyncio.to_thread(self._prepare, image))
        parent = self.cloud.options.quick_starts and await asyncio.to_thread(_parent_for, image, env)
        if self._signalled:
            return
        if parent:
            start = functools.partial(parent.fork, _MOVE_IN + _NO_HUFFMAN_CODE + _BOOT, ["-c"])
        else:
            command = [self.root / "usr/local/bin/python", "-c", _BOOT]
            start = functools.partial(subprocess.Popen, command, start_new_session=True)
        output, written = os.pipe()
        with open(os.devnull) as nothing:
            streams = {"stdin": nothing.fileno(), "stdout": written, "stderr": written}
            self._process = start(env=env, cwd=self.root / "root", **streams)
        os.close(written)
        lines = asyncio.StreamReader(limit=2**26)
        await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(lines), os.fdopen(output, "rb")
        )
        async for line in lines:
            self._log(line.decode(errors="replace"))
        if (code := await asyncio.to_thread(self._process.wait)) and not self._signalled:
            self._log(f"Runner failed with exit code: {code}\n")

    def _prepare(self, image):
        # No test's task edits a file of its image.
        links = (
            self.cloud.options.quick_starts and image.root.stat().st_dev == self.cloud.folder.stat().st_dev
        )
        copy_tree(image.root, self.root, *(["--link"] if links else []))
        for folder in ("root", "tmp"):
            (self.root / folder).mkdir(exist_ok=True)
        for mount_id in self.definition.mount_ids:
            if self.cloud.options.quick_starts:
                copy_tree(f"{self._compiled(mount_id, image.python)}/.", self.root, "--link", "--force")
            else:
                self.cloud.files.unpack(mount_id, self.root)
        function = self.pool.function
        arguments = pb.ContainerArguments(
            task_id=self.id,
            function_id=function.id,
            app_id=function.app.id,
            function_def=self.definition,
            app_layout=self.cloud.apps.layout(function.app.id),
            environment_name="main",
        )
        (self.root / "arguments").write_bytes(arguments.SerializeToString())
        return client_folder(image.python)

    def _compiled(self, mount_id, python):
        """The mount's files with their bytecode, which every container would make again."""

        def make(folder):
            folder.mkdir()
            self.cloud.files.unpack(mount_id, folder)
            subprocess.run([find_python(python), "-Im", "compileall", "-qq", folder])

        return cached(f"{mount_id}-{python}", make, self.cloud.options.unpacked or self.cloud.folder)

    def _environment(self, image, url):
        env = {name: relocate(value, self.root) for name, value in image.env.items()}
        for secret_id in self.definition.secret_ids:
            env |= self.cloud.secrets.content(secret_id)
        env |= self.cloud.options.variables
        return (
            env
            | _OF_EVERY_CONTAINER
            | {
                "HOME": str(self.root / "root"),
                "TMPDIR": str(self.root / "tmp"),
                "PYTHONPATH": str(self.root / "root"),
                "MODAL_SERVER_URL": url,
                "MODAL_TASK_ID": self.id,
                "MODAL_ENVIRONMENT": "main",
                "MODAL_IDENTITY_TOKEN": "stand-in-identity",
                "MODAL_CONTAINER_ARGUMENTS_PATH": str(self.root / "arguments"),
            }
        )

    def _kill_all(self):
        if self._process.poll() is not None:
            return
        with contextlib.suppress(psutil.NoSuchProcess):
            first = psutil.Process(self._process.pid)
            for process in (first, *first.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def _log(self, text):
        self.cloud.logs.add(self.pool.function.app.id, text)
