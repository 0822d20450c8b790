"""Reads a Secret back. Modal shows one only to a container, so a small app runs for one call."""

import tempfile
from contextlib import suppress
from pathlib import Path

import modal
from modal.exception import NotFoundError

from synth_deploy.contract.limits import START_SECONDS
from synth_deploy.packaging import runtime_files
from synth_deploy_modal.deploying.images import gateway_image
from synth_deploy_modal.deploying.ownership import OwnObjects
from synth_deploy_modal.runtime.layout import Names, own_secrets


def read_secret(names: Names, name: str) -> dict[str, str]:
    with suppress(NotFoundError), tempfile.TemporaryDirectory() as scratch:
        secret = modal.Secret.from_name(name).hydrate()
        app = OwnObjects(names).new_app(names.part("secrets"))
        image = gateway_image(runtime_files("synth_deploy_modal"), Path(scratch))
        reader = app.function(image=image, secrets=[secret], timeout=START_SECONDS)(own_secrets)
        app.deploy()
        try:
            return dict(reader.remote())
        finally:
            app.stop()
    return {}
