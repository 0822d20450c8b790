"""The `Deployment` that users hold. It joins a deployment to its sessions."""

from typing import TYPE_CHECKING, Any

from synth_deploy.api.lasting import remove
from synth_deploy.deploying.deployment import BaseDeployment

if TYPE_CHECKING:
    from collections.abc import Sequence

    from synth_deploy.api.evaluation import Evaluation
    from synth_deploy.sessions.prompts import PromptSource
    from synth_deploy.sessions.session import Session


class Deployment(BaseDeployment):
    """A task behind a URL.

    >>> deployment = Deployment.open("mytask", on="modal")
    >>> deployment.url, deployment.token
    """

    def evaluate(
        self, prompts: "PromptSource | Sequence[PromptSource]" = "seed", **options: Any
    ) -> "Evaluation":
        """Score prompts on a split, and compare each with the first, as `synth-deploy eval` does.

        >>> deployment.evaluate(["seed", "mine.txt"], split="test").results[1]["verdict"]

        A prompt is "seed", a file, a session or its id, or a dict of texts by module. `options` are `models`,
        `base_url`, `split`, `seeds`, `repeats`, `max_cost`, `prices`, `concurrency` and `fresh`.
        """
        from synth_deploy.api.evaluation import evaluate

        return evaluate(self, prompts, options)

    def optimize(self, **options: Any) -> "Session":
        """Start a session on this deployment.

        `options` are the API's fields (`algorithm`, `policy`, `gepa`, `mipro`, `proposer`) or the session's
        settings (`model`, `seeds`, `generations`, `max_cost`, `start_from`, ...).
        The others stay as they last were.
        """
        from synth_deploy.sessions import registration

        return registration.optimize(self, **options)

    def down(self) -> None:
        """Remove the deployment with its rollout records, after ending its sessions and saving them here."""
        remove(self.platform, self.name)
