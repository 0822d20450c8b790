"""Serve a prompt-optimization task from Modal, AWS Lambda or your own machine."""

# The runtime imports this package on every cold start, so each name is loaded on its first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from synth_deploy.api.deployment import Deployment
    from synth_deploy.api.job import OfflineJob
    from synth_deploy.api.public import Handle, deploy, optimize, serve
    from synth_deploy.common.errors import (
        CheckError,
        PackagingError,
        PlatformError,
        SessionError,
        SynthDeployError,
        UsageError,
    )
    from synth_deploy.sessions.session import Session

__all__ = [
    "CheckError",
    "Deployment",
    "Handle",
    "OfflineJob",
    "PackagingError",
    "PlatformError",
    "Session",
    "SessionError",
    "SynthDeployError",
    "UsageError",
    "deploy",
    "optimize",
    "serve",
]

_MODULES = {
    "Deployment": "api.deployment",
    "Handle": "api.public",
    "OfflineJob": "api.job",
    "Session": "sessions.session",
    "deploy": "api.public",
    "optimize": "api.public",
    "serve": "api.public",
}

if not TYPE_CHECKING:  # A type checker that saw __getattr__ would accept any mistyped name.

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'common.errors')}"), name)

    def __dir__() -> list[str]:
        return __all__
