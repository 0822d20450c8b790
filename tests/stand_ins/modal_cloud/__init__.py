"""Modal on loopback: the real SDK deploys to it, and the real container entrypoint runs on it.

What the SDK does is real. What the servers do is our reading of Modal's documentation, and no evidence
about Modal. The protocol is internal to the SDK, so a new release of `modal` may need changes here.
"""

import asyncio
import inspect
import random
import signal
import threading
from contextlib import contextmanager
from pathlib import Path

from tests.support.harness import NO_FILE

from .cloud import TOKEN_ID, TOKEN_SECRET, Cloud, Options


class StandIn:
    """A running cloud, as a test on another thread sees it."""

    def __init__(self, cloud, loop):
        self._cloud, self._loop = cloud, loop
        self.options = cloud.options
        self.counts = cloud.counts
        """How often each RPC was called, and `throttled`, `redirected`, `containers` and bytes moved.

        Those are `uploaded_bytes` and `downloaded_bytes`. `deployer` counts the RPCs from no container.
        """
        self.env = {
            "MODAL_SERVER_URL": self._do(cloud.start),
            "MODAL_TOKEN_ID": TOKEN_ID,
            "MODAL_TOKEN_SECRET": TOKEN_SECRET,
            "MODAL_CONFIG_PATH": NO_FILE,
            "MODAL_DISABLE_API_PROXY": "1",
        }

    def kill_workers(self):
        self._do(self._cloud.functions.signal, signal.SIGKILL, web=False)

    def kill_gateways(self):
        self._do(self._cloud.functions.signal, signal.SIGKILL, web=True)

    def kill_runners(self):
        return self._do(self._cloud.functions.signal_runners, signal.SIGKILL)

    def preempt_runners(self):
        return self._do(self._cloud.functions.signal_runners, signal.SIGINT)

    def limit_runners(self, seconds):
        """Tell runners that a call has this long. A slow start on a busy machine is let off."""
        self.options.variables["SYNTH_DEPLOY_RUNNER_SECONDS"] = str(seconds)
        self.kill_runners()

    def runner_calls(self):
        """How many have ended since the last call."""
        return self.counts.pop("ended runner", 0)

    def preempt_workers(self):
        self._do(self._cloud.functions.signal, signal.SIGINT, web=False)

    def time_out_workers(self):
        """Cancel the spawned inputs that are running, as their function's timeout would."""
        self._do(self._cloud.calls.time_out_spawned)

    def set_faults(self, store_failures=0.0, repeated_messages=0.0, seed=0):
        self.options.store_failures, self.options.repeated_messages = store_failures, repeated_messages
        self._cloud.chance = random.Random(seed)

    def set_latency(self, seconds):
        self.options.latency = seconds

    def log_earlier(self, app_name, lines):
        """`lines` has how many seconds ago each text was printed."""
        app_id = self._cloud.apps.named[app_name].id
        self._do(lambda: [self._cloud.logs.add(app_id, text, ago) for ago, text in lines])

    def expire_dicts(self):
        """What a week without reads or writes does."""
        self._do(self._cloud.dicts.expire)

    def objects(self):
        """The names of everything in the workspace, as `kind:name`."""
        return self._do(self._cloud.objects)

    def pools(self, app_prefix):
        """The container pools of the apps whose names start so."""
        return self._do(self._cloud.functions.describe, app_prefix)

    def stored(self):
        """Every byte that was uploaded, stored or logged, apart from named Secrets."""
        return self._do(self._cloud.stored)

    def address(self, app_name, function_name):
        """The URL that a web function has, or will have."""
        return self._do(self._cloud.edge.address, app_name, function_name)

    def contents(self):
        """What every Dict, Volume and Secret holds, as {"kind:name": {key: value}}."""
        return self._do(self._cloud.contents)

    def restore(self, contents):
        """Make the objects that `contents` once gave."""
        self._do(self._cloud.restore, contents)

    def close(self):
        self._do(self._cloud.close)

    def _do(self, action, *args, **kwargs):
        async def on_loop():
            result = action(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        return asyncio.run_coroutine_threadsafe(on_loop(), self._loop).result()


@contextmanager
def running(folder, **options):
    """Start a cloud that keeps its files in `folder`. The options are the fields of `Options`."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="modal-stand-in", daemon=True)
    thread.start()
    stand_in = StandIn(Cloud(Path(folder).resolve(), Options(**options)), loop)
    try:
        yield stand_in
    finally:
        stand_in.close()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
